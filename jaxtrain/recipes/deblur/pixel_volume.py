"""PVDNet's pixel volume: for each pixel, the 25 matches in the previous output that its 5x5 neighbours' flows imply."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.warp import neighbourhoods, pixel_positions

_WINDOW = 5
CANDIDATES = _WINDOW**2
_GREY_WEIGHTS = np.array([0.2989, 0.587, 0.114], np.float32)
_X_OFFSETS, _Y_OFFSETS = np.indices((_WINDOW, _WINDOW)).reshape(2, CANDIDATES) - _WINDOW // 2


def to_grey(images: Array) -> Array:
    """Converts RGB (..., 3) to grey (...)."""
    return (images * _GREY_WEIGHTS).sum(-1)


def pixel_volume(previous: Array, flow: Array, current: Array) -> Array:
    """Returns the volume (B, H, W, 25), from two grey images (B, H, W) and the flow (B, H, W, 2) to the previous one.

    A candidate on or beyond the frame's edge is replaced by the current pixel. One whose neighbour is itself outside
    the frame is 0.
    """
    batch_size, height, width = previous.shape
    target_x, target_y = jnp.unstack((pixel_positions(height, width) + flow).astype(jnp.int32), axis=-1)
    x = _gather_neighbours(target_x) + _X_OFFSETS
    y = _gather_neighbours(target_y) + _Y_OFFSETS
    is_inside = (x >= 1) & (x <= width - 2) & (y >= 1) & (y <= height - 2)
    batch_index = jnp.arange(batch_size)[:, None, None, None]
    candidates = previous[batch_index, y * is_inside, x * is_inside]
    candidates = jnp.where(is_inside, candidates, current[..., None])
    has_neighbour = _gather_neighbours(jnp.ones((1, height, width)))
    return candidates * has_neighbour


def _gather_neighbours(values: Array) -> Array:
    """Returns (B, H, W, 25), where channel c holds the value of (B, H, W) at each pixel's position minus offset c."""
    windows = neighbourhoods(values, _WINDOW)[..., ::-1].reshape(*values.shape, _WINDOW, _WINDOW)
    return windows.swapaxes(3, 4).reshape(*values.shape, -1)
