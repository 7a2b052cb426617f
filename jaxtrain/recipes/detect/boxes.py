"""Anchor points, box decoding and IoU. Boxes are (..., 4) as x1, y1, x2, y2 in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.extremes import select_maximum, select_minimum

STRIDES = (8, 16, 32)
_MAX_LOG_SIZE = 20  # Keeps areas finite, and with them the gradients of anchors that the loss masks out.
_EPSILON = np.finfo(np.float32).eps


class Anchors(NamedTuple):
    """The M anchor points of an image, ordered by pyramid level, row and column."""

    points: np.ndarray  # (M, 2) as x, y.
    strides: np.ndarray  # (M, 1).


def make_anchors(image_size: Sequence[int]) -> Anchors:
    """Returns an anchor at the centre of each cell of each level, for an image of that height and width."""
    height, width = image_size
    points, strides = [], []
    for stride in STRIDES:
        rows, columns = np.indices((height // stride, width // stride))
        cells = np.column_stack([columns.ravel(), rows.ravel()])
        points.append((cells + 0.5) * stride)
        strides.append(np.full((len(cells), 1), stride))
    return Anchors(np.concatenate(points).astype(np.float32), np.concatenate(strides).astype(np.float32))


def decode_boxes(offsets: Array, anchors: Anchors) -> Array:
    """Converts the network's offsets (..., M, 4) to boxes (..., M, 4)."""
    centres = anchors.points + offsets[..., :2] * anchors.strides
    half_sizes = jnp.exp(select_minimum(offsets[..., 2:], _MAX_LOG_SIZE)) * anchors.strides / 2
    return jnp.concatenate([centres - half_sizes, centres + half_sizes], axis=-1)


def iou(a: Array, b: Array) -> Array:
    """Returns the intersection over union of two arrays of boxes that broadcast together."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def generalised_iou(a: Array, b: Array) -> Array:
    """Returns the GIoU (Rezatofighi et al., 2019) of two arrays of boxes that broadcast together."""
    intersection, union = _intersection_and_union(a, b)
    hull_width = select_maximum(a[..., 2], b[..., 2]) - select_minimum(a[..., 0], b[..., 0])
    hull_height = select_maximum(a[..., 3], b[..., 3]) - select_minimum(a[..., 1], b[..., 1])
    hull = select_maximum(hull_width * hull_height, _EPSILON)
    return intersection / union - (hull - union) / hull


def _intersection_and_union(a: Array, b: Array) -> tuple[Array, Array]:
    # Width and height are computed apart because a last axis of length two does not vectorise.
    width = select_minimum(a[..., 2], b[..., 2]) - select_maximum(a[..., 0], b[..., 0])
    height = select_minimum(a[..., 3], b[..., 3]) - select_maximum(a[..., 1], b[..., 1])
    intersection = select_maximum(width, 0) * select_maximum(height, 0)
    return intersection, select_maximum(_area(a) + _area(b) - intersection, _EPSILON)


def _area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
