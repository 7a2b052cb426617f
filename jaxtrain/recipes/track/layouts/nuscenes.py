"""The submission file that nuScenes' devkit scores, with boxes in its global coordinates."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from scipy.spatial.transform import Rotation

from jaxtrain.paths import write_atomically
from jaxtrain.recipes.track.geometry import bottom_to_centre, transform_points
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Results
from jaxtrain.recipes.track.objects import Objects

SUBMISSION_FILE = "nuscenes.json"
_MAX_BOXES_PER_SAMPLE = 500
_ATTRIBUTES = (
    "cycle.with_rider",
    "cycle.without_rider",
    "pedestrian.moving",
    "pedestrian.standing",
    "pedestrian.sitting_lying_down",
    "vehicle.moving",
    "vehicle.parked",
    "vehicle.stopped",
)
_ATTRIBUTE_GROUP_BY_CLASS = {
    "car": "vehicle",
    "truck": "vehicle",
    "bus": "vehicle",
    "trailer": "vehicle",
    "construction_vehicle": "vehicle",
    "motorcycle": "cycle",
    "bicycle": "cycle",
    "pedestrian": "pedestrian",
}
_UNTRACKED_CLASSES = ("construction_vehicle", "traffic_cone", "barrier")


def write_submission(config: ConfigDict, folder: Path, dataset: Dataset, results: Results) -> None:
    """Writes the boxes of all cameras, grouped by sample."""
    boxes_by_sample: dict[str, list] = defaultdict(list)
    for video, predictions in zip(dataset.videos, results, strict=True):
        for frame, objects in zip(video.frames, predictions, strict=True):
            valid = objects.select((objects["size"] > 0).all(1))
            token = frame.nuscenes_info["sample_token"]
            boxes_by_sample[token] += _global_boxes(config.data.classes, video.name, frame, valid)
    submission = {
        "meta": {
            "use_camera": True,
            "use_lidar": False,
            "use_radar": config.model.radar.enabled,
            "use_map": False,
            "use_external": False,
        },
        "results": {
            token: _distance_nms(boxes, config.test.nms_distance)[:_MAX_BOXES_PER_SAMPLE]
            for token, boxes in boxes_by_sample.items()
        },
    }
    write_atomically(folder / SUBMISSION_FILE, json.dumps(submission).encode())


def _global_boxes(classes: list[str], video_name: str, frame: Frame, objects: Objects) -> Iterator[dict[str, Any]]:
    """Yields one camera's objects in the submission's format."""
    camera_to_world = np.array(frame.nuscenes_info["trans_matrix"])[:3]
    camera_rotation = camera_to_world[:, :3]
    centres = transform_points(objects["location"] + bottom_to_centre(objects["size"]), camera_to_world)
    velocities = objects.get("velocity", np.zeros((objects.count, 3))) @ camera_rotation.T
    attribute_logits = objects.get("attributes", np.zeros((objects.count, len(_ATTRIBUTES))))
    for row, label in enumerate(objects["label"]):
        class_name = classes[label]
        score = float(objects["score"][row])
        height, width, length = objects["size"][row].tolist()
        box = {
            "sample_token": frame.nuscenes_info["sample_token"],
            "translation": centres[row].tolist(),
            "size": [width, length, height],
            "velocity": velocities[row, :2].tolist(),
            "rotation": _global_quaternion(objects["yaw"][row], camera_rotation),
            "detection_name": class_name,
            "detection_score": score,
            "attribute_name": _best_attribute(class_name, attribute_logits[row]),
        }
        if "id" not in objects:
            yield box
        elif class_name not in _UNTRACKED_CLASSES:
            tracking_id = f"{video_name}-{objects['id'][row]}"  # Each camera numbers its own tracks.
            yield box | {"tracking_name": class_name, "tracking_score": score, "tracking_id": tracking_id}


def _global_quaternion(yaw: float, camera_rotation: np.ndarray) -> list[float]:
    """Returns a box's orientation in the world as w, x, y, z."""
    box_to_camera = Rotation.from_euler("YX", [yaw, np.pi / 2])  # In nuScenes, a box's own z axis points up.
    x, y, z, w = (Rotation.from_matrix(camera_rotation) * box_to_camera).as_quat().tolist()
    return [w, x, y, z]


def _best_attribute(class_name: str, logits: Sequence[float]) -> str:
    """Returns the likeliest of the attributes that the class can have, or an empty string if it has none."""
    logit_by_attribute = dict(zip(_ATTRIBUTES, logits, strict=True))
    group = _ATTRIBUTE_GROUP_BY_CLASS.get(class_name)
    candidates = [attribute for attribute in _ATTRIBUTES if attribute.split(".")[0] == group]
    return max(candidates, key=lambda attribute: logit_by_attribute[attribute], default="")


def _distance_nms(boxes: list[dict[str, Any]], min_distance: float) -> list[dict[str, Any]]:
    """Sorts boxes by score, and drops each that is nearer than `min_distance` to a better one of its class.

    Distances are measured in the ground plane.
    """
    kept = []
    kept_positions: dict[str, list] = defaultdict(list)
    for box in sorted(boxes, key=lambda box: -box["detection_score"]):
        position = box["translation"][:2]
        rivals = kept_positions[box["detection_name"]]
        if min_distance and rivals and np.linalg.norm(np.subtract(rivals, position), axis=1).min() < min_distance:
            continue
        kept.append(box)
        rivals.append(position)
    return kept
