"""Drawing objects, heatmaps and the bird's-eye view. Images are RGB uint8 (H, W, 3)."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import cv2
import numpy as np

from jaxtrain.recipes.track.geometry import cuboid_corners, project
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.reports.drawing import draw_boxes, label_colour

_HEAD_BONES = [(0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)]
_ARM_BONES = [(5, 6), (5, 7), (7, 9), (6, 8), (8, 10)]
_TORSO_AND_LEG_BONES = [(5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)]
_SKELETON = _HEAD_BONES + _ARM_BONES + _TORSO_AND_LEG_BONES
# A cuboid's edges join the corners whose indices differ in one bit.
_CUBOID_EDGES = [(a, b) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]
_FRONT_CROSS = [(0, 3), (1, 2)]
_FOOTPRINT_EDGES = [(0, 1), (1, 5), (5, 4), (4, 0)]

_GROUND_TRUTH_COLOUR = (0, 160, 0)
_PREDICTION_COLOUR = (220, 0, 0)
_RADAR_COLOUR = (0, 110, 255)
_ARROW_COLOUR = (255, 0, 255)

_MIN_DEPTH = 0.1  # In metres. Nearer points are not projected.
_MAX_COORDINATE = 2**15  # A wild prediction beyond this, or a NaN, would overflow in OpenCV.
_BIRDS_EYE_SIDE = 512
_BIRDS_EYE_METRES = 64


def draw_objects(
    image: np.ndarray,
    objects: Objects,
    classes: Sequence[str],
    calib: np.ndarray | None,
    radar_points: np.ndarray | None = None,
) -> np.ndarray:
    """Returns the image with 2D or 3D boxes, skeletons, arrows to the previous positions, and radar points.

    Tracks are coloured by id, and detections by class.
    """
    canvas = image.copy()
    colour_indices = objects.get("id", objects["label"])
    captions = []
    for index, colour_index in enumerate(colour_indices):
        row = objects.row(index)
        captions.append(_caption(row, classes))
        if "location" in row and calib is not None:
            [corners] = _corners(objects.select([index]))
            _draw_cuboid(canvas, corners, calib, label_colour(colour_index))
        if "joints" in row:
            _draw_skeleton(canvas, row["joints"])
        if "tracking" in row:
            _draw_line(canvas, np.stack([row["point"], row["point"] + row["tracking"]]), _ARROW_COLOUR, arrow=True)
    if radar_points is not None and calib is not None:
        in_front = radar_points[radar_points[:, 2] > _MIN_DEPTH, :3]
        _draw_dots(canvas, project(in_front, calib), _RADAR_COLOUR)

    top_left = objects["box"][:, :2].clip(-_MAX_COORDINATE, _MAX_COORDINATE)
    max_size = 0 if "location" in objects else 2 * _MAX_COORDINATE  # Beside a cuboid, only the caption is drawn.
    boxes = np.hstack([top_left, top_left + objects.box_sizes.clip(0, max_size)])
    return draw_boxes(canvas, boxes, colour_indices, captions)


def _caption(row: Mapping[str, Any], classes: Sequence[str]) -> str:
    words = []
    if "id" in row:
        words.append(str(row["id"]))
    elif row["score"] < 1:  # Decoded targets have a score of 1.
        words.append(f"{row['score']:.2f}")
    if len(classes) > 1:
        words.append(classes[row["label"]])
    if "depth" in row:
        words.append(f"{row['depth']:.0f} m")
    return " ".join(words)


def overlay_heatmap(image: np.ndarray, heatmap: np.ndarray, opacity: float) -> np.ndarray:
    """Blends a heatmap (h, w, C) from 0 to 1 over an image. Each cell has the colour of its highest channel."""
    palette = np.array([label_colour(channel) for channel in range(heatmap.shape[-1])])
    coloured = palette[heatmap.argmax(-1)] * heatmap.max(-1)[..., None]
    enlarged = cv2.resize(coloured.astype(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    return cv2.addWeighted(image, 1 - opacity, enlarged, opacity, 0)


def draw_birds_eye_view(
    ground_truth: Objects, predictions: Objects | None, radar_points: np.ndarray | None = None
) -> np.ndarray:
    """Returns the scene from above with the camera at the bottom, the labels in green and the predictions in red."""
    canvas = np.full((_BIRDS_EYE_SIDE, _BIRDS_EYE_SIDE, 3), 240, np.uint8)
    if radar_points is not None:
        _draw_dots(canvas, _to_birds_eye(radar_points[:, :3]), _RADAR_COLOUR)
    for objects, colour in ((ground_truth, _GROUND_TRUTH_COLOUR), (predictions, _PREDICTION_COLOUR)):
        if objects is not None and "location" in objects:
            _draw_footprints(canvas, objects, colour)
    return canvas


def _draw_footprints(canvas: np.ndarray, objects: Objects, colour: Sequence[int]) -> None:
    """Draws each 3D box from above, with a line to its front and an arrow as long as one second's travel."""
    for index, corners in enumerate(_to_birds_eye(_corners(objects))):
        for edge in _FOOTPRINT_EDGES:
            _draw_line(canvas, corners[list(edge)], colour)
        _draw_line(canvas, np.stack([corners.mean(0), corners[:2].mean(0)]), colour)
        if "velocity" in objects:
            path = objects["location"][index] + np.outer([0, 1], objects["velocity"][index])
            _draw_line(canvas, _to_birds_eye(path), _ARROW_COLOUR, arrow=True)


def _to_birds_eye(points: np.ndarray) -> np.ndarray:
    """Maps points (..., 3) in the camera's coordinates to pixels (..., 2) of the bird's-eye view."""
    side = _BIRDS_EYE_SIDE
    x_and_z = points[..., ::2]
    return x_and_z * [side, -side] / _BIRDS_EYE_METRES + [side / 2, side]


def _corners(objects: Objects) -> np.ndarray:
    return cuboid_corners(objects["location"], objects["size"], objects["yaw"])


def _draw_cuboid(canvas: np.ndarray, corners: np.ndarray, calib: np.ndarray, colour: Sequence[int]) -> None:
    if corners[:, 2].min() > _MIN_DEPTH:
        for edge in _CUBOID_EDGES + _FRONT_CROSS:
            _draw_line(canvas, project(corners[list(edge)], calib), colour)


def _draw_skeleton(canvas: np.ndarray, joints: np.ndarray) -> None:
    for index, bone in enumerate(_SKELETON):
        if joints[bone, 2].all():
            _draw_line(canvas, joints[bone, :2], label_colour(index))


def _draw_line(canvas: np.ndarray, ends: np.ndarray, colour: Sequence[int], arrow: bool = False) -> None:
    if np.all(abs(ends) < _MAX_COORDINATE):
        draw = cv2.arrowedLine if arrow else cv2.line
        thickness = 1 + max(canvas.shape) // 1000
        start, end = ends.round().astype(int).tolist()
        draw(canvas, start, end, colour, thickness, cv2.LINE_AA)


def _draw_dots(canvas: np.ndarray, points: np.ndarray, colour: Sequence[int]) -> None:
    radius = 2 + max(canvas.shape) // 600
    drawable = points[(abs(points) < _MAX_COORDINATE).all(1)]
    for point in drawable.round().astype(int).tolist():
        cv2.circle(canvas, point, radius, colour, cv2.FILLED, cv2.LINE_AA)
