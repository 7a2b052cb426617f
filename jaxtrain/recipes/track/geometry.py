"""Crops, pinhole cameras and angles.

Points are x, y, and image sizes are height, width. A camera looks along z, with y pointing down. The functions of
angles take NumPy or JAX arrays.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import cv2
import numpy as np

BIN_CENTRES = np.array([-np.pi / 2, np.pi / 2])  # The angle is regressed from the centres of two overlapping bins.
# The corners of a unit cuboid as forwards, down and sideways, relative to the centre of its bottom face.
_UNIT_CORNERS = np.array(list(product((0.5, -0.5), (0, -1), (0.5, -0.5))))


def crop_matrix(centre: Any, crop_width: float, output_size: Sequence[int], degrees: float = 0.0) -> np.ndarray:
    """Returns the similarity transform (2, 3) from a rotated crop, given in the source's pixels, to the output."""
    height, width = output_size
    matrix = cv2.getRotationMatrix2D((0, 0), degrees, width / crop_width)
    matrix[:, 2] = np.array([width, height]) / 2 - matrix[:, :2] @ centre
    return matrix


def central_crop_width(source_size: Sequence[int], output_size: Sequence[int], whole_frame: bool) -> float:
    """Returns the source's long side or, with `whole_frame`, the narrowest crop that contains all of the source."""
    height, width = source_size[:2]
    if whole_frame:
        return max(width, height * output_size[1] / output_size[0])
    return max(height, width)


def central_crop(source_size: Sequence[int], output_size: Sequence[int], whole_frame: bool) -> np.ndarray:
    """Returns the transform (2, 3) of the crop that evaluation uses."""
    height, width = source_size[:2]
    crop_width = central_crop_width(source_size, output_size, whole_frame)
    return crop_matrix((width / 2, height / 2), crop_width, output_size)


def compose_with_flip(matrix: np.ndarray, width: int) -> np.ndarray:
    """Returns the transform (2, 3) that flips an image of that width horizontally and then applies `matrix`."""
    return matrix @ [[-1, 0, width - 1], [0, 1, 0], [0, 0, 1]]


def warp_image(image: np.ndarray, matrix: np.ndarray, output_size: Sequence[int]) -> np.ndarray:
    height, width = output_size
    return cv2.warpAffine(image, matrix, (width, height))


def transform_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies an affine transform (M, N + 1) to points (..., N)."""
    return points @ matrix[:, :-1].T + matrix[:, -1]


def default_camera(image_size: Sequence[int], focal_length: float) -> np.ndarray:
    """Returns a camera matrix (3, 4) whose principal point is the image's centre."""
    height, width = image_size[:2]
    return np.array([[focal_length, 0, width / 2, 0], [0, focal_length, height / 2, 0], [0, 0, 1, 0]])


def project(points: np.ndarray, calib: np.ndarray) -> np.ndarray:
    """Projects points (..., 3) to pixels (..., 2) with a camera matrix (3, 4)."""
    homogeneous = transform_points(points, calib)
    return homogeneous[..., :2] / homogeneous[..., 2:]


def unproject(pixels: np.ndarray, depths: np.ndarray, calib: np.ndarray) -> np.ndarray:
    """Returns the points (N, 3) in the camera's coordinates that lie behind pixels (N, 2) at depths (N,)."""
    homogeneous = np.column_stack([pixels * depths[:, None], depths])
    return (homogeneous - calib[:, 3]) @ np.linalg.inv(calib[:, :3]).T


def cuboid_corners(locations: np.ndarray, sizes: np.ndarray, yaws: np.ndarray) -> np.ndarray:
    """Returns the corners (N, 8, 3) of 3D boxes, starting with the four of the front face.

    Args:
      locations: (N, 3), the centres of the bottom faces.
      sizes: (N, 3) as height, width and length.
      yaws: (N,), the rotations about y.
    """
    forwards, down, sideways = np.moveaxis(_UNIT_CORNERS * sizes[:, None, [2, 0, 1]], -1, 0)
    cos, sin = np.cos(yaws)[:, None], np.sin(yaws)[:, None]
    return locations[:, None] + np.stack([cos * forwards + sin * sideways, down, cos * sideways - sin * forwards], -1)


def bottom_to_centre(sizes: np.ndarray) -> np.ndarray:
    """Returns the offsets (N, 3) from the centres of 3D boxes' bottom faces up to their centres."""
    return sizes[:, :1] * [0, -0.5, 0]


def wrap_angles(angles: Any) -> Any:
    """Returns the same angles in the range from -pi to pi."""
    return (angles + np.pi) % (2 * np.pi) - np.pi


def ray_angles(columns: Any, calib: Any) -> Any:
    """Returns the angles of the rays through image columns. An object's yaw is its observation angle plus this."""
    xp = columns.__array_namespace__()
    return xp.arctan2(columns - calib[0, 2], calib[0, 0])


def decode_observation_angles(bins: Any) -> Any:
    """Converts the `rot` head's outputs (..., 8) to observation angles (...).

    Each of the two bins has four channels: the logits for outside and inside, and the sine and cosine of the residual.
    """
    xp = bins.__array_namespace__()
    angles = xp.arctan2(bins[..., 2::4], bins[..., 3::4]) + BIN_CENTRES
    is_first_bin = bins[..., 1] > bins[..., 5]
    return xp.where(is_first_bin, angles[..., 0], angles[..., 1])
