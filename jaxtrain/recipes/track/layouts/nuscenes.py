"""The file that nuScenes' devkit scores, in its global frame."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from scipy.spatial.transform import Rotation

from jaxtrain.paths import write_atomically
from jaxtrain.recipes.track.geometry import moved
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Results
from jaxtrain.recipes.track.objects import Objects

FILE, MOST_BOXES = "nuscenes.json", 500
_ATTRIBUTES = ["cycle.with_rider", "cycle.without_rider", "pedestrian.moving", "pedestrian.standing"]
_ATTRIBUTES += ["pedestrian.sitting_lying_down", "vehicle.moving", "vehicle.parked", "vehicle.stopped"]
_KINDS = dict.fromkeys(("car", "truck", "bus", "trailer", "construction_vehicle"), "vehicle")
_KINDS |= {"motorcycle": "cycle", "bicycle": "cycle", "pedestrian": "pedestrian"}
_UNTRACKED = ("construction_vehicle", "traffic_cone", "barrier")


def _boxes(classes: list[str], video: str, frame: Frame, objects: Objects) -> Iterator[dict[str, Any]]:
    to_world = np.array(frame.details["trans_matrix"])[:3]
    middles = moved(objects["location"] - objects["size"][:, :1] * [0, 0.5, 0], to_world)
    velocities = objects.get("velocity", np.zeros((objects.count, 3))) @ to_world[:, :3].T
    for row, label in enumerate(objects["label"]):
        name, score = classes[label], float(objects["score"][row])
        logits = dict(zip(_ATTRIBUTES, objects["attributes"][row] if "attributes" in objects else [0] * 8, strict=True))
        possible = [attribute for attribute in _ATTRIBUTES if attribute.split(".")[0] == _KINDS.get(name)]
        upright = Rotation.from_euler("YX", [objects["yaw"][row], np.pi / 2])  # A box's own z points up.
        box = {"sample_token": frame.details["sample_token"], "translation": middles[row].tolist()}
        box |= {"size": objects["size"][row, [1, 2, 0]].tolist(), "velocity": velocities[row, :2].tolist()}
        box |= {"rotation": np.roll((Rotation.from_matrix(to_world[:, :3]) * upright).as_quat(), 1).tolist()}
        box |= {"detection_name": name, "detection_score": score}
        box |= {"attribute_name": max(possible, key=logits.__getitem__, default="")}
        if "id" not in objects:
            yield box
        elif name not in _UNTRACKED:  # Each camera has tracks of its own.
            yield box | {"tracking_name": name, "tracking_score": score, "tracking_id": f"{video}-{objects['id'][row]}"}


def _best(boxes: list[dict[str, Any]], distance: float) -> list[dict[str, Any]]:
    """Without those that lie, seen from above, within that distance of a better one of their class."""
    kept, places = [], defaultdict[str, list](list)
    for box in sorted(boxes, key=lambda box: -box["detection_score"]):
        others, place = places[box["detection_name"]], box["translation"][:2]
        if not (distance and others and np.linalg.norm(np.subtract(others, place), axis=1).min() < distance):
            kept.append(box)
            others.append(place)
    return kept[:MOST_BOXES]


def write_submission(config: ConfigDict, folder: Path, dataset: Dataset, results: Results) -> None:
    samples = defaultdict[str, list](list)
    for video, found in zip(dataset.videos, results, strict=True):
        for frame, objects in zip(video.frames, found, strict=True):
            solid = objects.only((objects["size"] > 0).all(1))
            samples[frame.details["sample_token"]] += _boxes(config.data.classes, video.name, frame, solid)
    used = {"camera": True, "lidar": False, "radar": config.model.radar.enabled, "map": False, "external": False}
    content = {"meta": {f"use_{name}": value for name, value in used.items()}}
    content["results"] = {token: _best(boxes, config.test.nms_distance) for token, boxes in samples.items()}
    write_atomically(folder / FILE, json.dumps(content).encode())
