"""COCO's JSON files, with the keys for videos, 3D and radar that CenterTrack's and CenterFusion's converters add."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.boxes import coco, results
from jaxtrain.data.boxes.records import Box, coco_box, corners_to_xywh
from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.heads import JOINT_COUNT
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Results, Video
from jaxtrain.recipes.track.objects import Objects

LAYOUT = f"COCO: {coco.LAYOUT}; nuScenes: annotations/{{0}}.json or annotations_3sweeps/{{0}}.json"
RESULTS_FILE = "results.json"
_KEYPOINT_RESULTS_FILE = "keypoints.json"
_FILE_PATTERNS = {
    "instances": ("annotations/instances_{}2017.json", "annotations/instances_{}.json"),
    "keypoints": ("annotations/person_keypoints_{}2017.json", "annotations/person_keypoints_{}.json"),
    "radar": ("annotations_3sweeps/{}.json",),
}
_RADAR_ROWS = [0, 1, 2, 8, 9]  # Where nuScenes' 18 values of a point hold x, y, z and the ego-compensated vx and vz.
_UNKNOWN_VELOCITY = -1000  # The converters mark an unknown velocity by a value at or below this.


class _Field(NamedTuple):
    """How an optional column of `Objects` is stored in an annotation or a result."""

    key: str
    shape: tuple[int, ...] = ()
    default: float = np.nan  # The value for an entry that lacks the key.


_FIELDS = {
    "joints": _Field("keypoints", (JOINT_COUNT, 3), default=0),
    "depth": _Field("depth"),
    "size": _Field("dim", (3,)),
    "alpha": _Field("alpha"),
    "centre": _Field("amodel_center", (2,)),
    "location": _Field("location", (3,)),
    "yaw": _Field("rotation_y"),
    "velocity": _Field("velocity", (3,)),
    "attribute": _Field("attributes", default=0),
    "score": _Field("score"),
    "pose_score": _Field("pose_score"),
    "area": _Field("area"),
}


class _Extras(NamedTuple):
    """What an annotation or a result holds besides its box."""

    track_id: int
    values: dict[str, Any]  # By the names of `_FIELDS`.


def locate(root: Path, split: str) -> Path | None:
    """Returns one of the split's annotation files, if there is any."""
    return coco.locate(root, split) or _find_file(root, split, "keypoints") or _find_file(root, split, "radar")


def _find_file(root: Path, split: str, kind: str) -> Path | None:
    paths = (root / pattern.format(split) for pattern in _FILE_PATTERNS[kind])
    return next((path for path in paths if path.is_file()), None)


def _preferred_file_kind(config: ConfigDict) -> str:
    if config.model.radar.enabled:
        return "radar"
    return "keypoints" if "pose" in config.model.heads else "instances"


def read(config: ConfigDict, root: Path, split: str, file: Path, training: bool) -> Dataset:
    """Reads the annotation file that suits the model, or else `file`. Each camera of a video is its own video."""
    file = _find_file(root, split, _preferred_file_kind(config)) or file
    content = read_json(file)
    listing = coco.parse(root, split, file, content)
    extras_by_image = _read_extras(file, content, with_keypoints="pose" in config.model.heads)
    columns = _columns_in(extras_by_image.values()) - {"score"}
    label_by_category = {category: label for label, category in enumerate(listing.categories)}

    frames_by_video = defaultdict(list)
    for number, (image, entry) in enumerate(zip(listing.images, content["images"], strict=True)):
        labels = [label_by_category[box.category] for box in image.boxes]
        objects = _to_objects(image.boxes, labels, extras_by_image[image.id], columns)
        assert isinstance(image.file, Path)
        with _reporting_errors(f"{file}, images[{number}]"):
            frame = _make_frame(entry, image.id, image.file, objects)
            name = f"{entry['video_id']}-{entry.get('sensor_id', 1)}" if "video_id" in entry else f"image {image.id}"
        frames_by_video[name].append(frame)
    videos = [Video(name, sorted(frames, key=lambda frame: frame.number)) for name, frames in frames_by_video.items()]
    layout = "nuscenes" if videos and videos[0].frames[0].nuscenes_info else "coco"
    return Dataset(layout, str(file), listing.categories, videos)


def _read_extras(file: Path, content: Mapping[str, Any], with_keypoints: bool) -> defaultdict[Any, list[_Extras]]:
    """Returns the extras of each image's annotations, in the order of the file."""
    extras_by_image = defaultdict(list)
    for number, entry in enumerate(content.get("annotations", [])):
        with _reporting_errors(f"{file}, annotations[{number}]"):
            if not with_keypoints:
                entry = entry | {"keypoints": None}
            extras_by_image[entry["image_id"]].append(_parse_extras(entry, number))
    return extras_by_image


def _make_frame(entry: Mapping[str, Any], image_id: int | str, file: Path, objects: Objects) -> Frame:
    calib = np.array(entry["calib"], float).reshape(3, 4) if "calib" in entry else None
    radar = np.array(entry["radar_pc"], np.float32)[_RADAR_ROWS].T if "radar_pc" in entry else None
    nuscenes_info = {key: entry[key] for key in ("sample_token", "trans_matrix")} if "sample_token" in entry else {}
    number = int(entry["frame_id"]) if "video_id" in entry else 1
    return Frame(number, file, objects, image_id, calib, radar, nuscenes_info=nuscenes_info)


@contextmanager
def _reporting_errors(where: str) -> Iterator[None]:
    """Turns the errors that a malformed entry causes into a `UsageError` that names it."""
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise UsageError(f"{where} is not in COCO's format ({error!r}).") from error


def _parse_extras(entry: Mapping[str, Any], number: int) -> _Extras:
    """Parses the entry at that position of its file. Without a `track_id` it gets a negative one that is unique."""
    entry = {**entry}
    if "velocity_cam" in entry:
        entry["velocity"] = entry["velocity_cam"]
    if "velocity" in entry:
        velocity = np.array(entry["velocity"][:3], float)  # The converters write a fourth number.
        is_known = min(entry["velocity"]) > _UNKNOWN_VELOCITY
        entry["velocity"] = velocity if is_known else np.full_like(velocity, np.nan)
    if isinstance(entry.get("attributes"), dict):  # Labelling tools store their own attributes under the same key.
        del entry["attributes"]
    if entry.get("attributes", 0) not in range(9):
        raise ValueError("attributes must be from 0 to 8")

    values = {}
    for name, field in _FIELDS.items():
        value = entry.get(field.key)
        if value is not None and np.size(value):
            values[name] = np.array(value, float).reshape(field.shape)
    track_id = int(np.int64(entry["track_id"])) if "track_id" in entry else -1 - number
    return _Extras(track_id, values)


def _columns_in(extras_of_images: Iterable[list[_Extras]]) -> set[str]:
    """Returns the optional columns that at least one entry has."""
    return {name for image_extras in extras_of_images for extras in image_extras for name in extras.values}


def _to_objects(boxes: Sequence[Box], labels: Sequence[int], extras: Sequence[_Extras], columns: set[str]) -> Objects:
    """Returns one image's table, which has all of `columns` even if its own entries lack some."""
    values = {}
    for name in columns:
        field = _FIELDS[name]
        default = np.full(field.shape, field.default)
        values[name] = np.reshape([entry.values.get(name, default) for entry in extras], (-1, *field.shape))
    corners = [box.corners for box in boxes]
    ids = [entry.track_id for entry in extras]
    is_crowd = [box.ignored for box in boxes]
    return Objects.from_labels(corners, labels, ids, ignored=is_crowd, crowd=is_crowd, **values)


def to_results(data: ConfigDict, image_id: int | str, objects: Objects) -> Iterator[dict[str, Any]]:
    """Yields a frame's objects in COCO's results format, with a key for each further column whose value is known."""
    columns = {field.key: objects[name] for name, field in _FIELDS.items() if name in objects}
    columns["bbox"] = corners_to_xywh(objects["box"]).clip([-np.inf, -np.inf, 0, 0])
    for row, label in enumerate(objects["label"]):
        result = {"image_id": image_id, "category_id": data.class_ids[label]}
        if "id" in objects:
            result["track_id"] = int(objects["id"][row])
        for key, column in columns.items():
            if np.isfinite(column[row]).all():
                value = column[row].astype(float).round(6)
                result[key] = value.ravel().tolist() if value.ndim else value.item()
        yield result


def write_results(config: ConfigDict, folder: Path, dataset: Dataset, predictions: Results) -> None:
    """Writes the results and, for poses, a second file in which the score is that of the pose."""
    frame_predictions = (objects for video in predictions for objects in video)
    entries = [
        entry
        for frame, objects in zip(dataset.frames, frame_predictions, strict=True)
        for entry in to_results(config.data, frame.id, objects)
    ]
    results.write(folder / RESULTS_FILE, entries)
    poses = [entry | {"score": entry["pose_score"]} for entry in entries if "pose_score" in entry]
    if poses:
        results.write(folder / _KEYPOINT_RESULTS_FILE, poses)


def read_results(config: ConfigDict, path: Path, dataset: Dataset) -> Results:
    """Reads a result file, or the one in the folder that `predict` wrote."""
    if path.is_dir():
        path = path / RESULTS_FILE
    label_by_class_id = {class_id: label for label, class_id in enumerate(config.data.class_ids)}
    boxes_by_image: dict[int | str, list[Box]] = {frame.id: [] for frame in dataset.frames}
    extras_by_image = defaultdict(list)
    for number, (where, entry) in enumerate(results.entries(path)):
        with _reporting_errors(where):
            split = config.data.split
            results.require_known_ids(where, entry, split, image_id=boxes_by_image, category_id=label_by_class_id)
            bbox = entry["bbox"] if "bbox" in entry else _keypoint_bbox(entry["keypoints"])
            box = coco_box(where, bbox, label_by_class_id[entry["category_id"]])
            extras = _parse_extras(entry, number)
            extras.values["score"] = float(entry["score"])  # Unlike an annotation, a result must have one.
            boxes_by_image[entry["image_id"]].append(box)
            extras_by_image[entry["image_id"]].append(extras)
    columns = _columns_in(extras_by_image.values()) | {"score"}

    def objects_in(frame: Frame) -> Objects:
        boxes = boxes_by_image[frame.id]
        return _to_objects(boxes, [box.category for box in boxes], extras_by_image[frame.id], columns)

    return [[objects_in(frame) for frame in video.frames] for video in dataset.videos]


def _keypoint_bbox(keypoints: Sequence[float]) -> list[float]:
    """Returns the left, top, width and height of the box round a flat list of keypoints."""
    points = np.reshape(keypoints, (-1, 3))[:, :2]
    return [*points.min(0), *np.ptp(points, 0)]
