"""Resizing with PyTorch's sampling positions."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.extremes import larger


def interpolation_matrix(source: int, target: int, aligned: bool) -> np.ndarray:
    """(target, source): row i holds the two weights that make output i."""
    index = np.arange(target)
    position = index * (source - 1) / max(target - 1, 1) if aligned else (index + 0.5) * source / target - 0.5
    return np.maximum(0, 1 - np.abs(position.clip(0, source - 1)[:, None] - np.arange(source)))


def bilinear(x: Array, size: tuple[int, ...], *, aligned: bool, axes: tuple[int, int] = (1, 2)) -> Array:
    """Resizes two axes of x to `size` without antialiasing; `aligned` is PyTorch's `align_corners`.

    Written as matrix products, whose gradients are matrix products too; a gather's gradient is a slow scatter.
    """
    for axis, target in zip(axes, size, strict=True):
        if x.shape[axis] != target:
            matrix = jnp.asarray(interpolation_matrix(x.shape[axis], target, aligned), x.dtype)
            x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 1), precision=lax.Precision.HIGHEST), -1, axis)
    return x


def padded_to_multiple(x: Array, multiple: int) -> Array:
    """(B, H, W, C), with its last row and column repeated until both sides divide."""
    return jnp.pad(x, ((0, 0), *((0, -side % multiple) for side in x.shape[1:3]), (0, 0)), "edge")


def doubled(x: Array) -> Array:
    """(B, H, W, C) -> (B, 2H, 2W, C), by repeating pixels."""
    return x.repeat(2, 1).repeat(2, 2)


def max_halved(x: Array) -> Array:
    """A 2x2 max pool of (B, H, W, C), whose gradient is no scatter."""
    height, width = x.shape[1] // 2, x.shape[2] // 2
    cells = x[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, -1)
    rows = larger(*jnp.unstack(cells, axis=4))
    return larger(*jnp.unstack(rows, axis=2))


def nearest_indices(source: int, target: int) -> np.ndarray:
    """(target,): the source index floor(i * source / target), in float32 like PyTorch's `nearest`."""
    position = np.arange(target, dtype=np.float32) * (np.float32(source) / np.float32(target))
    return np.minimum(position.astype(np.int32), source - 1)


def nearest(x: Array, size: tuple[int, ...]) -> Array:
    """(B, H, W, ...) -> (B, *size, ...)."""
    return x[:, nearest_indices(x.shape[1], size[0])][:, :, nearest_indices(x.shape[2], size[1])]
