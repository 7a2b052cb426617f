"""KITTI's tracking and object layouts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.errors import UsageError, unknown
from jaxtrain.recipes.track.geometry import moved, projected
from jaxtrain.recipes.track.layouts.records import (
    HALVES,
    Dataset,
    Frame,
    Results,
    Row,
    Video,
    by_frame,
    half,
    numbered_images,
    read_rows,
    result_file,
    write_rows,
)
from jaxtrain.recipes.track.objects import Objects

LAYOUT = "KITTI: training/ or testing/, with image_02/ or image_2/"
CATEGORIES = {1: "Pedestrian", 2: "Car", 3: "Cyclist"}
# The label of each type, and whether it is ignored. Others have none.
_TYPES = {"pedestrian": (0, False), "car": (1, False), "cyclist": (2, False), "van": (1, True), "truck": (1, True)}
_TYPES |= {"person": (0, True), "person_sitting": (0, True), "dontcare": (-1, True)}
_DROPPED = ("tram", "misc")
_TRACK_COLUMNS, _OBJECT_COLUMNS = (17, 18), (15, 16)  # A result has a score besides.


def locate(root: Path, split: str) -> Path | None:
    """The folder of the images. Each archive may have been unpacked into a folder of its own."""
    part = {"train": "training", "test": "testing", **dict.fromkeys(HALVES, "training")}.get(split)
    forms = (f"{above}{part}/{name}" for name in ("image_02", "image_2") for above in ("", "*/"))
    return next((found for form in forms if part for found in sorted(root.glob(form))), None)


def read(config: ConfigDict, root: Path, split: str, images: Path, training: bool) -> Dataset:
    def beside(name: str) -> Path:
        """The folder that goes with these images."""
        archive = images.parents[1].name.replace("image_2", name.replace("02", "2"))
        own = [images.with_name(name), root / archive / images.parent.name / name, root / name]
        return next((folder for folder in own if folder.is_dir()), own[0])

    stills, videos = images.name == "image_2", []
    labels, cameras = beside("label_2" if stills else "label_02"), beside("calib")

    def rows_of(name: str) -> Any:
        return (
            read_rows(labels / f"{name}.txt", _OBJECT_COLUMNS if stills else _TRACK_COLUMNS) if labels.exists() else ()
        )

    if stills:
        files = list(numbered_images(images).items())
        for number, file in half(files, split, len(files) // 2):
            frame = _frame(number, file, list(rows_of(file.stem)), _camera(cameras, file.stem))
            videos.append(Video(file.stem, [frame._replace(id=number)]))
        return Dataset("kitti_object", str(images.parent), CATEGORIES, videos)
    for folder in sorted(path for path in images.iterdir() if path.is_dir()):
        files, calib = list(numbered_images(folder).items()), _camera(cameras, folder.name)
        files = half(files, split, len(files) // 2)
        rows = by_frame(rows_of(folder.name), [number for number, _ in files])
        videos.append(Video(folder.name, [_frame(number, file, rows[number], calib) for number, file in files]))
    return Dataset("kitti", str(images.parent), CATEGORIES, videos)


def _camera(folder: Path, name: str) -> np.ndarray | None:
    """The left colour camera's. The keys that the two sets spell differently are not needed."""
    if not folder.exists():
        return None
    for row in read_rows(folder / f"{name}.txt"):
        if row.cells[0].rstrip(":") == "P2":
            if len(numbers := row.numbers(1)) != 12 or not np.linalg.det(np.reshape(numbers, (3, 4))[:, :3]):
                raise UsageError(f"{row.where}: P2 must be the 12 numbers of a camera's matrix.")
            return np.reshape(numbers, (3, 4))
    raise UsageError(f"{folder / name}.txt has no line for P2.")


def _table(rows: Sequence[Row]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Each row's type and id, and (N, 15): truncation, occlusion, alpha, box, size, location, yaw and score."""
    types, ids, numbers = [], [], []
    for place, row in enumerate(rows):
        first = 2 * (len(row.cells) in _TRACK_COLUMNS)
        if (kind := row.cells[first].lower()) not in (*_TYPES, *_DROPPED):
            raise UsageError(f"{row.where}: {unknown('type', kind, (*_TYPES, *_DROPPED))}")
        row.box(first + 4)
        types.append(kind)
        ids.append(row.whole(1) if first else place)
        numbers.append([*row.numbers(first + 1), 1][:15])
    return types, np.array(ids, int), np.reshape(numbers, (-1, 15))


def _objects(types: list[str], ids: np.ndarray, numbers: np.ndarray, calib: np.ndarray | None) -> Objects:
    labels, ignored = np.reshape([_TYPES.get(kind, (0, 0)) for kind in types], (-1, 2)).T
    objects = Objects.labelled(numbers[:, 3:7], labels, ids, ignored)
    if calib is not None:
        solid = np.where((numbers[:, 7:10] > 0).all(1, keepdims=True), numbers, np.nan)
        middles = solid[:, 10:13] - solid[:, 7:8] * [0, 0.5, 0]
        objects.update(alpha=solid[:, 2], size=solid[:, 7:10], location=solid[:, 10:13], yaw=solid[:, 13])
        objects.update(centre=projected(middles, calib), depth=moved(middles, calib)[:, 2])
    return objects


def _frame(number: int, file: Path, rows: list[Row], calib: np.ndarray | None) -> Frame:
    types, ids, numbers = _table(rows)
    objects = _objects(types, ids, numbers, calib).only(np.isin(types, _DROPPED, invert=True))
    whole = [(id, kind.removesuffix("_sitting"), *own[:14]) for id, kind, own in zip(ids, types, numbers, strict=True)]
    return Frame(number, file, objects, calib=calib, rows=whole)


def result_rows(dataset: Dataset, objects: Objects) -> list[tuple]:
    """From the id on."""
    names = dict(zip(dataset.labels, CATEGORIES.values(), strict=True))
    objects = objects.having(box=np.hstack([objects["box"][:, :2], objects["box"][:, :2] + objects.sides.clip(0)]))
    absent = {"alpha": [-10], "box": [0] * 4, "size": [-1] * 3, "location": [-1000] * 3, "yaw": [-10], "score": [1]}
    table = np.column_stack([objects.get(name, np.tile(x, (objects.count, 1))) for name, x in absent.items()])
    rows = zip(objects.get("id", objects["label"]), objects["label"], table, strict=True)
    return [(id, names[label], -1, -1, *numbers) for id, label, numbers in rows]


def write_results(config: ConfigDict, folder: Path, dataset: Dataset, results: Results) -> None:
    first = 0 if dataset.layout == "kitti" else 2
    for video, found in zip(dataset.videos, results, strict=True):
        frames = zip(video.frames, found, strict=True)
        rows = [(frame.number, *row)[first:] for frame, objects in frames for row in result_rows(dataset, objects)]
        write_rows(folder / f"{video.name}.txt", rows, " ")


def read_results(config: ConfigDict, folder: Path, dataset: Dataset) -> Results:
    results = list[list[Objects]]()
    for video in dataset.videos:
        path, numbers = result_file(folder, video), [frame.number for frame in video.frames]
        if dataset.layout == "kitti":
            frames = list(by_frame(read_rows(path, _TRACK_COLUMNS), numbers, lambda row: row.cells[2], True).values())
        else:
            frames = [list(read_rows(path, _OBJECT_COLUMNS))]
        results.append([])
        for frame, (types, ids, table) in zip(video.frames, map(_table, frames), strict=True):
            objects = _objects(types, ids, table, frame.calib).having(score=table[:, 14])
            objects = objects.only(np.isin(types, [name.lower() for name in CATEGORIES.values()]))
            results[-1].append(objects.having(label=np.array(dataset.labels)[objects["label"]]))
    return results
