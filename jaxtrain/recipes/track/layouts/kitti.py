"""KITTI's tracking and object layouts.

An object row holds the type and then 14 numbers, and a result adds a score. A tracking row puts the frame and the id
before those.
"""

import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import File, files_by_stem
from jaxtrain.data.numbering import describe_unmatched
from jaxtrain.errors import UsageError, unknown_name_error
from jaxtrain.recipes.track.geometry import bottom_to_centre, project, transform_points
from jaxtrain.recipes.track.layouts.records import (
    TRAIN_HALF,
    VAL_HALF,
    Dataset,
    Frame,
    Results,
    Video,
    list_numbered_images,
    select_half,
)
from jaxtrain.recipes.track.layouts.rows import (
    Row,
    check_rows_have_images,
    group_by_frame,
    read_result_rows,
    read_rows,
    result_file,
    write_rows,
)
from jaxtrain.recipes.track.objects import Objects

log = logging.getLogger(__name__)
LAYOUT = "KITTI: training/ or testing/, with image_02/ or image_2/"
CATEGORIES = {1: "Pedestrian", 2: "Car", 3: "Cyclist"}
_SPLIT_FOLDERS = {"train": "training", TRAIN_HALF: "training", VAL_HALF: "training", "test": "testing"}
_LEARNED_TYPES = {"pedestrian": 0, "car": 1, "cyclist": 2}
# Each of these types is an ignored region for the given label, or for all labels if that is -1.
_IGNORED_TYPES = {"van": 1, "truck": 1, "person": 0, "person_sitting": 0, "dontcare": -1}
_DROPPED_TYPES = ("tram", "misc")
_LABEL_BY_TYPE = _LEARNED_TYPES | _IGNORED_TYPES
_ALL_TYPES = (*_LABEL_BY_TYPE, *_DROPPED_TYPES)

_TRACKING_COLUMN_COUNTS = (17, 18)
_OBJECT_COLUMN_COUNTS = (15, 16)
# The positions among the numbers that follow the type. The first two are the truncation and the occlusion.
_ALPHA, _BOX, _SIZE, _LOCATION, _YAW, _SCORE = 2, slice(3, 7), slice(7, 10), slice(10, 13), 13, 14
# The columns of a result in order, with KITTI's placeholders for those that a model does not predict.
_RESULT_DEFAULTS = {
    "alpha": [-10],
    "box": [0] * 4,
    "size": [-1] * 3,
    "location": [-1000] * 3,
    "yaw": [-10],
    "score": [1],
}


class _ParsedRows(NamedTuple):
    types: list[str]  # In lower case.
    ids: np.ndarray  # (N,).
    numbers: np.ndarray  # (N, 15): the numbers after the type. A missing score is 1.


def locate(root: Path, split: str) -> Path | None:
    """Returns the split's image folder, if there is one. Its archive may have been unpacked into its own folder."""
    if split not in _SPLIT_FOLDERS:
        return None
    for name in ("image_02", "image_2"):
        for archive in ("", "*/"):
            folders = sorted(root.glob(f"{archive}{_SPLIT_FOLDERS[split]}/{name}"))
            if folders:
                return folders[0]
    return None


def read(config: ConfigDict, root: Path, split: str, images: Path, training: bool) -> Dataset:
    calib_folder = _companion_folder(root, images, "calib")
    if images.name == "image_2":
        videos = _read_still_images(images, _companion_folder(root, images, "label_2"), calib_folder, split)
        return Dataset("kitti_object", str(images.parent), CATEGORIES, videos)
    videos = _read_videos(images, _companion_folder(root, images, "label_02"), calib_folder, split)
    return Dataset("kitti", str(images.parent), CATEGORIES, videos)


def _companion_folder(root: Path, images: Path, name: str) -> Path:
    """Returns the folder `name` that goes with the images: beside them, in its own archive's folder, or in `root`."""
    archive = images.parents[1].name.replace("image_2", name.replace("02", "2"))
    candidates = [images.with_name(name), root / archive / images.parent.name / name, root / name]
    return next((folder for folder in candidates if folder.is_dir()), candidates[0])


def _read_still_images(image_folder: Path, label_folder: Path, calib_folder: Path, split: str) -> list[Video]:
    files = list_numbered_images(image_folder, is_video=False)
    _report_unmatched(label_folder, {file.stem for file in files.values()})
    videos = []
    for number, file in select_half(files, split, train_count=len(files) // 2).items():
        rows = list(_label_rows(label_folder, file.stem, _OBJECT_COLUMN_COUNTS))
        frame = _make_frame(number, file, rows, _read_camera(calib_folder, file.stem))
        videos.append(Video(file.stem, [frame._replace(id=number)]))
    return videos


def _read_videos(image_folder: Path, label_folder: Path, calib_folder: Path, split: str) -> list[Video]:
    videos = []
    for folder in sorted(path for path in image_folder.iterdir() if path.is_dir()):
        files = list_numbered_images(folder)
        calib = _read_camera(calib_folder, folder.name)
        rows_by_frame = group_by_frame(_label_rows(label_folder, folder.name, _TRACKING_COLUMN_COUNTS))
        check_rows_have_images(label_folder / f"{folder.name}.txt", rows_by_frame, files)
        files = select_half(files, split, train_count=len(files) // 2)
        frames = [_make_frame(number, file, rows_by_frame.get(number, []), calib) for number, file in files.items()]
        videos.append(Video(folder.name, frames))
    _report_unmatched(label_folder, {video.name for video in videos})
    return videos


def _report_unmatched(label_folder: Path, names: Collection[str]) -> None:
    """The labels come in an archive of their own, so a user may have all of them and only some of the images."""
    if strays := [file for name, file in files_by_stem(label_folder, (".txt",)).items() if name not in names]:
        log.warning("%s They are left out.", describe_unmatched("label files", strays))


def _label_rows(folder: Path, name: str, column_counts: Sequence[int]) -> Iterable[Row]:
    """Returns a label file's rows, or none for a split without a label folder."""
    return read_rows(folder / f"{name}.txt", column_counts) if folder.exists() else ()


def _read_camera(folder: Path, name: str) -> np.ndarray | None:
    """Returns P2, the matrix (3, 4) of the left colour camera, or None if the data has no calibration."""
    if not folder.exists():
        return None
    for row in read_rows(folder / f"{name}.txt"):
        if row.cells[0].rstrip(":") == "P2":
            numbers = row.numbers(1)
            if len(numbers) != 12 or not np.linalg.det(np.reshape(numbers, (3, 4))[:, :3]):
                raise UsageError(f"{row.where}: P2 must be the 12 numbers of a camera's matrix.")
            return np.reshape(numbers, (3, 4))
    raise UsageError(f"{folder / name}.txt has no line for P2.")


def _parse_rows(rows: Sequence[Row]) -> _ParsedRows:
    """Parses one frame's rows of either layout. Object rows get their positions as ids."""
    types, ids, numbers = [], [], []
    for index, row in enumerate(rows):
        is_tracking_row = len(row.cells) in _TRACKING_COLUMN_COUNTS
        type_column = 2 if is_tracking_row else 0
        object_type = row.cells[type_column].lower()
        if object_type not in _ALL_TYPES:
            raise UsageError(f"{row.where}: {unknown_name_error('type', object_type, _ALL_TYPES)}")
        row.box_from_corners(type_column + 1 + _BOX.start)  # This refuses a box of negative size.
        types.append(object_type)
        ids.append(row.integer(1) if is_tracking_row else index)
        values = row.numbers(type_column + 1)
        has_score = len(values) > _SCORE
        numbers.append(values if has_score else [*values, 1])
    return _ParsedRows(types, np.array(ids, int), np.reshape(numbers, (-1, _SCORE + 1)))


def _to_objects(parsed: _ParsedRows, calib: np.ndarray | None) -> Objects:
    """Returns an object for every row, even of a dropped type. The 3D columns need `calib`."""
    labels = [_LABEL_BY_TYPE.get(object_type, 0) for object_type in parsed.types]
    is_ignored = [object_type in _IGNORED_TYPES for object_type in parsed.types]
    objects = Objects.from_labels(parsed.numbers[:, _BOX], labels, parsed.ids, is_ignored)
    if calib is None:
        return objects
    has_3d_box = (parsed.numbers[:, _SIZE] > 0).all(1, keepdims=True)
    numbers = np.where(has_3d_box, parsed.numbers, np.nan)
    centres = numbers[:, _LOCATION] + bottom_to_centre(numbers[:, _SIZE])
    return objects.with_columns(
        alpha=numbers[:, _ALPHA],
        size=numbers[:, _SIZE],
        location=numbers[:, _LOCATION],
        yaw=numbers[:, _YAW],
        centre=project(centres, calib),
        depth=transform_points(centres, calib)[:, 2],
    )


def _make_frame(number: int, file: File, rows: list[Row], calib: np.ndarray | None) -> Frame:
    parsed = _parse_rows(rows)
    objects = _to_objects(parsed, calib).select(np.isin(parsed.types, _DROPPED_TYPES, invert=True))
    raw_labels = [
        (track_id, object_type.removesuffix("_sitting"), *numbers[:_SCORE])  # trackeval knows only `person`.
        for object_type, track_id, numbers in zip(*parsed, strict=True)
    ]
    return Frame(number, file, objects, calib=calib, raw_labels=raw_labels)


def result_rows(dataset: Dataset, objects: Objects) -> list[tuple]:
    """Returns a frame's rows in the tracking format, without their first column, the frame's number."""
    type_by_label = dict(zip(dataset.labels, CATEGORIES.values(), strict=True))
    top_left = objects["box"][:, :2]
    objects = objects.with_columns(box=np.hstack([top_left, top_left + objects.box_sizes.clip(0)]))
    columns = [objects.get(name, np.tile(default, (objects.count, 1))) for name, default in _RESULT_DEFAULTS.items()]
    ids = objects.get("id", objects["label"])  # Detections have no ids, and the object format drops this column.
    truncation = occlusion = -1
    return [
        (track_id, type_by_label[label], truncation, occlusion, *numbers)
        for track_id, label, numbers in zip(ids, objects["label"], np.column_stack(columns), strict=True)
    ]


def write_results(config: ConfigDict, folder: Path, dataset: Dataset, results: Results) -> None:
    for video, predictions in zip(dataset.videos, results, strict=True):
        rows = [
            (frame.number, *row)
            for frame, objects in zip(video.frames, predictions, strict=True)
            for row in result_rows(dataset, objects)
        ]
        if dataset.layout == "kitti_object":
            rows = [row[2:] for row in rows]
        write_rows(folder / f"{video.name}.txt", rows, " ")


def read_results(config: ConfigDict, folder: Path, dataset: Dataset) -> Results:
    results = []
    for video in dataset.videos:
        if dataset.layout == "kitti":  # Each type may number its own tracks.
            frame_rows = read_result_rows(folder, video, _TRACKING_COLUMN_COUNTS, id_scope=lambda row: row.cells[2])
        else:
            frame_rows = [list(read_rows(result_file(folder, video), _OBJECT_COLUMN_COUNTS))]
        results.append(
            [_result_objects(dataset, frame, rows) for frame, rows in zip(video.frames, frame_rows, strict=True)]
        )
    return results


def _result_objects(dataset: Dataset, frame: Frame, rows: list[Row]) -> Objects:
    parsed = _parse_rows(rows)
    objects = _to_objects(parsed, frame.calib).with_columns(score=parsed.numbers[:, _SCORE])
    objects = objects.select(np.isin(parsed.types, list(_LEARNED_TYPES)))
    return objects.with_columns(label=np.array(dataset.labels)[objects["label"]])
