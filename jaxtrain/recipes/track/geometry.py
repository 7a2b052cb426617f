"""Crops, cameras and angles. Points are x, y, and a camera looks along z with y downwards.

The functions of angles take NumPy's arrays or JAX's.
"""

from itertools import product
from typing import Any

import cv2
import numpy as np

BIN_CENTRES = np.array([-np.pi / 2, np.pi / 2])
_CORNERS = np.array(list(product((0.5, -0.5), (0, -1), (0.5, -0.5))))  # Of a cuboid: forwards, down and sideways.


def similarity(centre: Any, span: float, size: Any, degrees: float = 0.0) -> np.ndarray:
    """(2, 3): takes the centre to the middle of an image of that height and width, and `span` to its whole width."""
    matrix = cv2.getRotationMatrix2D((0, 0), degrees, size[1] / span)
    matrix[:, 2] = np.array(size[::-1]) / 2 - matrix[:, :2] @ centre
    return matrix


def full_span(source: Any, size: Any, whole: bool) -> float:
    """The long side of a source of that height and width, or else as much as leaves nothing of it out."""
    return max(source[1], source[0] * size[1] / size[0]) if whole else max(source[:2])


def central_crop(source: Any, size: Any, whole: bool) -> np.ndarray:
    return similarity((source[1] / 2, source[0] / 2), full_span(source, size, whole), size)


def after_mirroring(matrix: np.ndarray, width: int) -> np.ndarray:
    """The map that first mirrors an image of that width."""
    return matrix @ [[-1, 0, width - 1], [0, 1, 0], [0, 0, 1]]


def warped(image: np.ndarray, matrix: np.ndarray, size: Any) -> np.ndarray:
    return cv2.warpAffine(image, matrix, tuple(size[::-1]))


def moved(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """(..., N) under an affine map (M, N + 1)."""
    return points @ matrix[:, :-1].T + matrix[:, -1]


def assumed_camera(source: Any, focal_length: float) -> np.ndarray:
    return np.array([[focal_length, 0, source[1] / 2, 0], [0, focal_length, source[0] / 2, 0], [0, 0, 1, 0]])


def projected(points: np.ndarray, calib: np.ndarray) -> np.ndarray:
    """(..., 3) -> (..., 2), by a camera (3, 4)."""
    rays = moved(points, calib)
    return rays[..., :2] / rays[..., 2:]


def unprojected(points: np.ndarray, depths: np.ndarray, calib: np.ndarray) -> np.ndarray:
    """(N, 2) and (N,) -> (N, 3)."""
    return (np.column_stack([points * depths[:, None], depths]) - calib[:, 3]) @ np.linalg.inv(calib[:, :3]).T


def cuboids(locations: np.ndarray, sizes: np.ndarray, yaws: np.ndarray) -> np.ndarray:
    """(N, 8, 3), the front's four first: from the bottoms' middles (N, 3), heights, widths and lengths, and (N,)."""
    forwards, down, sideways = np.moveaxis(_CORNERS * sizes[:, None, [2, 0, 1]], -1, 0)
    cos, sin = np.cos(yaws)[:, None], np.sin(yaws)[:, None]
    return locations[:, None] + np.stack([cos * forwards + sin * sideways, down, cos * sideways - sin * forwards], -1)


def wrapped(angles: Any) -> Any:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def bearing(columns: Any, calib: Any) -> Any:
    """What an object's yaw exceeds its observation angle by."""
    return columns.__array_namespace__().arctan2(columns - calib[0, 2], calib[0, 0])


def observation_angles(bins: Any) -> Any:
    """(..., 8) -> (...). Each bin has two logits, for outside and inside, then a sine and a cosine."""
    xp = bins.__array_namespace__()
    angles = xp.arctan2(bins[..., 2::4], bins[..., 3::4]) + BIN_CENTRES
    return xp.where(bins[..., 1] > bins[..., 5], angles[..., 0], angles[..., 1])
