"""COCO's JSON files, with the keys for videos, 3D and radar that CenterTrack's and CenterFusion's converters add."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.boxes import coco, results
from jaxtrain.data.boxes.records import coco_box, rectangles
from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.heads import JOINTS
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Results, Video
from jaxtrain.recipes.track.objects import Objects

LAYOUT = f"COCO: {coco.LAYOUT}; nuScenes: annotations/{{0}}.json or annotations_3sweeps/{{0}}.json"
FILE = "results.json"
# Each optional column's key in an annotation or a result, and its shape.
_KEYS = {"joints": ("keypoints", (JOINTS, 3)), "depth": ("depth", ()), "size": ("dim", (3,)), "alpha": ("alpha", ())}
_KEYS |= {"centre": ("amodel_center", (2,)), "location": ("location", (3,)), "yaw": ("rotation_y", ())}
_KEYS |= {"velocity": ("velocity", (3,)), "attribute": ("attributes", ()), "score": ("score", ())}
_KEYS |= {"pose_score": ("pose_score", ()), "area": ("area", ())}


def locate(root: Path, split: str) -> Path | None:
    return coco.locate(root, split) or _other_file(root, split, "person_keypoints") or _other_file(root, split, "radar")


def _other_file(root: Path, split: str, kind: str) -> Path | None:
    forms = (
        ["annotations_3sweeps/{}.json"] if kind == "radar" else [f"annotations/{kind}_{{}}{x}.json" for x in (2017, "")]
    )
    return next((path for form in forms if (path := root / form.format(split)).is_file()), None)


@contextmanager
def _entry(where: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise UsageError(f"{where} is not as COCO has it ({error!r}).") from error


def _values(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The optional columns that an annotation or a result has."""
    entry = {**entry, **({"velocity": entry["velocity_cam"]} if "velocity_cam" in entry else {})}
    if "velocity" in entry:  # The converters write a fourth number, and mark unknown ones by a large negative one.
        entry["velocity"] = np.array(entry["velocity"][:3], float) * (1 if min(entry["velocity"]) > -1000 else np.nan)
    if isinstance(entry.get("attributes"), dict):  # Labelling tools use the key for their own.
        del entry["attributes"]
    if entry.get("attributes", 0) not in range(9):
        raise ValueError("attributes must be from 0 to 8")
    given = {name: (entry[key], shape) for name, (key, shape) in _KEYS.items() if entry.get(key) is not None}
    values = {name: np.array(value, float).reshape(shape) for name, (value, shape) in given.items() if np.size(value)}
    return values | ({"id": int(np.int64(entry["track_id"]))} if "track_id" in entry else {})


def _objects(
    boxes: Sequence[Any], labels: Sequence[int], rows: Sequence[dict], names: set[str], **flags: Any
) -> Objects:
    columns = {}
    for name in names - {"id"}:
        absent = np.full(shape := _KEYS[name][1], 0 if name in ("joints", "attribute") else np.nan)
        columns[name] = np.reshape([row.get(name, absent) for row in rows], (-1, *shape))
    objects = Objects.labelled([box.corners for box in boxes], labels, **flags, **columns)
    # One without a track's id gets one that no other frame has.
    unique = -1 - np.array([row["number"] for row in rows], int)
    return objects.having(id=np.array([row.get("id", x) for row, x in zip(rows, unique, strict=True)], int))


def read(config: ConfigDict, root: Path, split: str, file: Path, training: bool) -> Dataset:
    kind = (
        "radar" if config.model.radar.enabled else "person_keypoints" if "pose" in config.model.heads else "instances"
    )
    content = read_json(file := _other_file(root, split, kind) or file)
    listing, rows = coco.parse(root, split, file, content), defaultdict(list)
    for number, entry in enumerate(content.get("annotations", [])):
        with _entry(f"{file}, annotations[{number}]"):
            wanted = entry if "pose" in config.model.heads else entry | {"keypoints": None}
            rows[entry["image_id"]].append(_values(wanted) | {"number": number})
    names = {name for own in rows.values() for row in own for name in row} - {"number", "score"}
    places, videos = {id: place for place, id in enumerate(listing.categories)}, defaultdict(list)
    for number, (image, entry) in enumerate(zip(listing.images, content["images"], strict=True)):
        crowds, labels = [box.ignored for box in image.boxes], [places[box.category] for box in image.boxes]
        objects = _objects(image.boxes, labels, rows[image.id], names, ignored=crowds, crowd=crowds)
        with _entry(f"{file}, images[{number}]"):
            calib = np.array(entry["calib"], float).reshape(3, 4) if "calib" in entry else None
            points = np.array(entry["radar_pc"], np.float32)[[0, 1, 2, 8, 9]].T if "radar_pc" in entry else None
            details = {key: entry[key] for key in ("sample_token", "trans_matrix") if "sample_token" in entry}
            name = f"{entry['video_id']}-{entry.get('sensor_id', 1)}" if "video_id" in entry else f"image {image.id}"
            time = int(entry["frame_id"]) if "video_id" in entry else 1
        assert isinstance(image.file, Path)
        videos[name].append(Frame(time, image.file, objects, image.id, calib, points, details=details))
    ordered = [Video(name, sorted(frames, key=lambda frame: frame.number)) for name, frames in videos.items()]
    layout = "nuscenes" if ordered and ordered[0].frames[0].details else "coco"
    return Dataset(layout, str(file), listing.categories, ordered)


def as_results(data: ConfigDict, image_id: int | str, objects: Objects) -> Iterator[dict[str, Any]]:
    columns = {key: objects[name] for name, (key, _) in _KEYS.items() if name in objects}
    columns["bbox"] = rectangles(objects["box"]).clip([-np.inf, -np.inf, 0, 0])
    for row, label in enumerate(objects["label"]):
        values = {key: x[row].astype(float).round(6) for key, x in columns.items() if np.isfinite(x[row]).all()}
        values = {key: (x.ravel() if x.ndim else x).tolist() for key, x in values.items()}
        track = {"track_id": int(objects["id"][row])} if "id" in objects else {}
        yield {"image_id": image_id, "category_id": data.class_ids[label], **track, **values}


def write_results(config: ConfigDict, folder: Path, dataset: Dataset, found: Results) -> None:
    frames = zip(dataset.frames, (objects for video in found for objects in video), strict=True)
    entries = [entry for frame, objects in frames for entry in as_results(config.data, frame.id, objects)]
    results.write(folder / FILE, entries)
    if poses := [entry | {"score": entry["pose_score"]} for entry in entries if "pose_score" in entry]:
        results.write(folder / "keypoints.json", poses)


def _box_round(keypoints: Sequence[float]) -> list[float]:
    points = np.reshape(keypoints, (-1, 3))[:, :2]
    return [*points.min(0), *np.ptp(points, 0)]


def read_results(config: ConfigDict, path: Path, dataset: Dataset) -> Results:
    path, places = path / FILE if path.is_dir() else path, {id: place for place, id in enumerate(config.data.class_ids)}
    rows: dict[int | str, list[dict]] = {frame.id: [] for frame in dataset.frames}
    for number, (where, entry) in enumerate(results.entries(path)):
        with _entry(where):
            results.require_known(where, entry, config.data.split, image_id=rows, category_id=places)
            box = coco_box(
                where,
                entry["bbox"] if "bbox" in entry else _box_round(entry["keypoints"]),
                places[entry["category_id"]],
            )
            rows[entry["image_id"]].append(
                _values(entry) | {"number": number, "box": box, "score": float(entry["score"])}
            )
    names = {"score", *(name for own in rows.values() for row in own for name in row)} - {"number", "box"}

    def of(own: list[dict]) -> Objects:
        return _objects([row["box"] for row in own], [row["box"].category for row in own], own, names)

    return [[of(rows[frame.id]) for frame in video.frames] for video in dataset.videos]
