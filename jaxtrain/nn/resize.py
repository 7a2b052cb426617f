"""Resizing, padding and pooling, with the sampling positions of PyTorch."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.extremes import select_maximum


def interpolation_matrix(source: int, target: int, aligned: bool) -> np.ndarray:
    """Returns the matrix (target, source) that resizes one axis linearly. `aligned` is PyTorch's `align_corners`."""
    index = np.arange(target)
    position = index * (source - 1) / max(target - 1, 1) if aligned else (index + 0.5) * source / target - 0.5
    distance = np.abs(position.clip(0, source - 1)[:, None] - np.arange(source))
    return np.maximum(0, 1 - distance)


def bilinear(x: Array, size: tuple[int, ...], *, aligned: bool, axes: tuple[int, int] = (1, 2)) -> Array:
    """Resizes two axes of x to `size` without antialiasing; `aligned` is PyTorch's `align_corners`.

    It uses matrix products, whose gradients are matrix products too. The gradient of a gather would be a slow scatter.
    """
    for axis, target in zip(axes, size, strict=True):
        if x.shape[axis] != target:
            matrix = jnp.asarray(interpolation_matrix(x.shape[axis], target, aligned), x.dtype)
            x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 1), precision=lax.Precision.HIGHEST), -1, axis)
    return x


def pad_to_multiple(x: Array, multiple: int) -> Array:
    """Pads (B, H, W, C) by repeating its last row and column, until H and W are divisible by `multiple`."""
    _, height, width, _ = x.shape
    return jnp.pad(x, ((0, 0), (0, -height % multiple), (0, -width % multiple), (0, 0)), "edge")


def upsample_2x(x: Array) -> Array:
    """Upsamples (B, H, W, C) to (B, 2H, 2W, C) by repeating pixels."""
    return x.repeat(2, 1).repeat(2, 2)


def max_pool_2x2(x: Array) -> Array:
    """Returns the 2x2 max pooling (B, H // 2, W // 2, C) of (B, H, W, C), in a form whose gradient needs no scatter."""
    height, width = x.shape[1] // 2, x.shape[2] // 2
    cells = x[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, -1)
    row_maxima = select_maximum(*jnp.unstack(cells, axis=4))
    return select_maximum(*jnp.unstack(row_maxima, axis=2))


def max_pool_3x3(x: Array) -> Array:
    """Returns a ResNet's max pooling of (B, H, W, C), at stride 2 with padding 1, whose gradient needs no scatter."""
    sides = [(side + 1) // 2 for side in x.shape[1:3]]
    margins = [(1, 2 * half + 1 - side) for half, side in zip(sides, x.shape[1:3], strict=True)]
    x = jnp.pad(x, ((0, 0), *margins, (0, 0)), constant_values=-jnp.inf)
    for axis in (2, 1):
        even, odd = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        left, middle = (lax.slice_in_dim(part, 0, -1, axis=axis) for part in (even, odd))
        x = select_maximum(select_maximum(left, middle), lax.slice_in_dim(even, 1, None, axis=axis))
    return x


def nearest_indices(source: int, target: int) -> np.ndarray:
    """Returns the source indices floor(i * source / target), (target,), computed in float32 as in PyTorch."""
    position = np.arange(target, dtype=np.float32) * (np.float32(source) / np.float32(target))
    return np.minimum(position.astype(np.int32), source - 1)
