"""The fixed position codes of a square grid of tokens, and of time."""

import jax.numpy as jnp
import numpy as np
from jax import Array

_BASE = 10000.0


def sine_code(side: int, channels: int) -> Array:
    """Returns (side * side, channels): the first half of the channels codes the row, and the second the column."""
    index = np.arange(channels // 2)
    angles = (2 * np.pi * np.arange(1, side + 1) / (side + 1e-6))[:, None] / _BASE ** (4 * (index // 2) / channels)
    code = np.where(index % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
    return jnp.concatenate([jnp.repeat(code, side, axis=0), jnp.tile(code, (side, 1))], axis=1)


def time_code(distances: Array, channels: int) -> Array:
    """Returns (..., channels) for distances in time (...), as shares of the longest that a pointer is read from."""
    index = np.arange(channels // 2)
    angles = distances[..., None] / (_BASE ** (4 * (index // 2) / channels)).astype(np.float32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def pairs_apart(x: Array) -> Array:
    """Reorders the last axis from (re, im, re, im, ...) to (re, re, ..., im, im, ...), as `rotate` takes it."""
    return x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape)


def rotate(x: Array) -> Array:
    """Applies the 2D rotary position embedding (RoPE) to (..., side * side, C), whose channels are `pairs_apart`."""
    side, channels = round(x.shape[-2] ** 0.5), x.shape[-1]
    angles = np.arange(side)[:, None] * _BASE ** (-4 * np.arange(channels // 4) / channels)

    def over_the_grid(table: np.ndarray) -> Array:
        by_column, by_row = np.tile(table, (side, 1)), np.repeat(table, side, axis=0)
        return jnp.asarray(np.concatenate([by_column, by_row], axis=1), x.dtype)

    cos, sin = over_the_grid(np.cos(angles)), over_the_grid(np.sin(angles))
    real, imaginary = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1)
