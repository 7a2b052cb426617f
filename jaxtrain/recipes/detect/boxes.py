"""Anchors and the geometry of boxes (..., 4), which are x1, y1, x2, y2 in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.extremes import larger, smaller

STRIDES = (8, 16, 32)
_LARGEST_LOG_SIZE = 20  # Areas stay finite, and so do the gradients of what is masked out.
_EPSILON = np.finfo(np.float32).eps


class Anchors(NamedTuple):
    """By level, row and column."""

    points: np.ndarray  # (M, 2) as x, y.
    strides: np.ndarray  # (M, 1).


def anchors_of(size: Sequence[int]) -> Anchors:
    """Of an image of that height and width."""
    cells = [(np.indices((size[0] // s, size[1] // s))[::-1].reshape(2, -1).T + 0.5) * s for s in STRIDES]
    strides = np.repeat(STRIDES, list(map(len, cells)))[:, None]
    return Anchors(np.concatenate(cells).astype(np.float32), strides.astype(np.float32))


def decoded(offsets: Array, anchors: Anchors) -> Array:
    """(..., M, 4)."""
    centres = anchors.points + offsets[..., :2] * anchors.strides
    halves = jnp.exp(smaller(offsets[..., 2:], _LARGEST_LOG_SIZE)) * anchors.strides / 2
    return jnp.concatenate([centres - halves, centres + halves], axis=-1)


def _shared_and_union(a: Array, b: Array) -> tuple[Array, Array]:
    """Corner by corner, because a last axis of two does not vectorise."""
    width, height = (smaller(a[..., i + 2], b[..., i + 2]) - larger(a[..., i], b[..., i]) for i in (0, 1))
    shared = larger(width, 0) * larger(height, 0)
    first, second = ((x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (a, b))
    return shared, larger(first + second - shared, _EPSILON)


def iou(a: Array, b: Array) -> Array:
    return jnp.divide(*_shared_and_union(a, b))


def generalised_iou(a: Array, b: Array) -> Array:
    """Rezatofighi et al. (2019)."""
    shared, union = _shared_and_union(a, b)
    width, height = (larger(a[..., i + 2], b[..., i + 2]) - smaller(a[..., i], b[..., i]) for i in (0, 1))
    hull = larger(width * height, _EPSILON)
    return shared / union - (hull - union) / hull
