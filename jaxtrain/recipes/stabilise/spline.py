"""A thin-plate spline (TPS) with a 5x5 grid of control points.

It maps output positions to input positions. Points are (x, y), normalised so that the corner pixels are at -1 and 1.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.warp import sample

GRID_SIDE = 5
_AFFINE_TERMS = 3


def _regular_grid(height: int, width: int) -> np.ndarray:
    """Returns evenly spaced points (height * width, 2), row by row."""
    return np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), -1).reshape(-1, 2)


CONTROL_POINTS = _regular_grid(GRID_SIDE, GRID_SIDE)


def map_points(offsets: Array, points: Array) -> Array:
    """Maps points (B, N, 2) through the spline that moves the control points by `offsets` (B, 25, 2)."""
    displacements = jnp.einsum(
        "bnf,fc,bcx->bnx", _basis(points), _offsets_to_coefficients(), offsets, precision=lax.Precision.HIGHEST
    )
    return points + displacements


def map_points_on_host(offsets: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Maps points (N, 2) for offsets (25, 2) in NumPy, so that N can vary without recompiling."""
    return points + _basis(points) @ _offsets_to_coefficients() @ offsets


def sampling_grid(offsets: Array, height: int, width: int) -> Array:
    """Returns the input position (B, H, W, 2) of every output pixel."""
    points = _regular_grid(height, width)
    displacements = jnp.matmul(_basis(points) @ _offsets_to_coefficients(), offsets, precision=lax.Precision.HIGHEST)
    return (points + displacements).reshape(-1, height, width, 2)


def warp_images(images: Array, offsets: Array) -> tuple[Array, Array]:
    """Returns the warped images (B, H, W, C), and masks (B, H, W, 1) that are 0 on their black margins."""
    size = images.shape[1:3]
    return sample(images, to_pixels(sampling_grid(offsets, *size), size))


def to_pixels(points: Any, size: Sequence[int]) -> Any:
    """Converts points (..., 2), in NumPy or JAX, from [-1, 1] to pixels."""
    return (points + 1) * _half_extent(size)


def normalise_matches(matches: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Converts pairs of points (N, 4) from pixels to [-1, 1]."""
    return matches / np.tile(_half_extent(size), 2) - 1


def _half_extent(size: Sequence[int]) -> np.ndarray:
    return (np.array(size[::-1], np.float32) - 1) / 2


def _basis(points: Any) -> Any:
    """Evaluates the 25 radial and the 3 affine basis functions at points (..., 2), giving (..., 28)."""
    xp = points.__array_namespace__()  # NumPy's points stay in NumPy, and so in float64.
    squared_distances = ((points[..., None, :] - CONTROL_POINTS) ** 2).sum(-1)
    radial = squared_distances * xp.log(squared_distances + 1e-6)
    return xp.concat([radial, xp.ones_like(points[..., :1]), points], axis=-1)


@cache
def _offsets_to_coefficients() -> np.ndarray:
    """Returns the matrix (28, 25) that solves the TPS system, from the offsets to the basis functions' coefficients."""
    interpolation_rows = _basis(CONTROL_POINTS)
    # The radial coefficients must be orthogonal to the affine functions.
    constraint_rows = np.pad(interpolation_rows[:, -_AFFINE_TERMS:].T, ((0, 0), (0, _AFFINE_TERMS)))
    return np.linalg.inv(np.vstack([interpolation_rows, constraint_rows]))[:, :-_AFFINE_TERMS]
