"""Bicubic resizing as PyTorch does it. JAX's own cubic kernel is another one."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_A = -0.75


def _bicubic_matrix(source: int, target: int) -> np.ndarray:
    """Returns (target, source), with half-pixel centres and the taps clamped to the edges."""
    position = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(position).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(position[:, None] - taps)
    near = ((_A + 2) * distance - (_A + 3)) * distance**2 + 1
    far = _A * (((distance - 5) * distance + 8) * distance - 4)
    matrix = np.zeros((target, source))
    np.add.at(matrix, (np.arange(target)[:, None], taps.clip(0, source - 1)), np.where(distance <= 1, near, far))
    return matrix


def bicubic(x: Array, size: tuple[int, ...], axes: tuple[int, int] = (1, 2)) -> Array:
    """Resizes two axes of x to `size`, without antialiasing."""
    for axis, target in zip(axes, size, strict=True):
        matrix = jnp.asarray(_bicubic_matrix(x.shape[axis], target), x.dtype)
        x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 1), precision=lax.Precision.HIGHEST), -1, axis)
    return x
