"""A thin-plate spline through a 5x5 grid. It leads from output to input; the corner pixels are at -1 and 1."""

from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.warp import sample

SIDE = 5


def _lattice(height: int, width: int) -> np.ndarray:
    """(H * W, 2) as x, y, row by row."""
    return np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), -1).reshape(-1, 2)


CONTROL_POINTS = _lattice(SIDE, SIDE)


def _features(points: Any) -> Any:
    """(..., 2) -> (..., 28): the radial and the affine part. NumPy stays in float64."""
    xp = points.__array_namespace__()
    squared = ((points[..., None, :] - CONTROL_POINTS) ** 2).sum(-1)
    return xp.concat([squared * xp.log(squared + 1e-6), xp.ones_like(points[..., :1]), points], axis=-1)


@cache
def _solution() -> np.ndarray:
    """(28, 25): from the offsets to the features' coefficients."""
    rows = _features(CONTROL_POINTS)
    return np.linalg.inv(np.vstack([rows, np.pad(rows[:, -3:].T, ((0, 0), (0, 3)))]))[:, :-3]


def mapped(offsets: Array, points: Array) -> Array:
    """Offsets (B, 25, 2) of the control points, and points (B, N, 2) -> (B, N, 2)."""
    return points + jnp.einsum(
        "bnf,fc,bcx->bnx", _features(points), _solution(), offsets, precision=lax.Precision.HIGHEST
    )


def mapped_on_host(offsets: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Likewise without the batch axis, for any number of points."""
    return points + _features(points) @ _solution() @ offsets


def grid(offsets: Array, height: int, width: int) -> Array:
    """(B, H, W, 2): `mapped` for every pixel."""
    points = _lattice(height, width)
    moves = jnp.matmul(_features(points) @ _solution(), offsets, precision=lax.Precision.HIGHEST)
    return (points + moves).reshape(-1, height, width, 2)


def in_pixels(points: Any, size: tuple[int, ...]) -> Any:
    return (points + 1) * _half(size)


def in_units(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Of rows (N, 4) of two points each."""
    return pixels / np.tile(_half(size), 2) - 1


def _half(size: tuple[int, ...]) -> np.ndarray:
    return (np.array(size[::-1], np.float32) - 1) / 2


def transformed(images: Array, offsets: Array) -> tuple[Array, Array]:
    """(B, H, W, C) as the spline shows it, and the mask (B, H, W, 1)."""
    size = images.shape[1:3]
    return sample(images, in_pixels(grid(offsets, *size), size))
