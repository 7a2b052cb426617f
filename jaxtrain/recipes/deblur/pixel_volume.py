"""For each pixel, the 25 candidates in the previous output that its neighbours' flows propose."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.nn.warp import neighbourhoods, pixel_positions

_SIZE = 5
_GREY = np.array([0.2989, 0.587, 0.114], np.float32)
_OFFSETS = np.indices((_SIZE, _SIZE)).reshape(2, -1) - _SIZE // 2  # x and y for each channel.


def grey(images: Array) -> Array:
    """(..., 3) -> (...)."""
    return (images * _GREY).sum(-1)


def pixel_volume(previous: Array, flow: Array, current: Array) -> Array:
    """Two grey images (B, H, W) and the flow (B, H, W, 2) from the current one -> (B, H, W, 25).

    A candidate on the frame's edge or beyond it is replaced by the current pixel.
    """
    batch, height, width = previous.shape

    def of_neighbours(x: Array) -> Array:
        """For each offset, the value so far back."""
        rows = neighbourhoods(x, _SIZE)[..., ::-1].reshape(*x.shape, _SIZE, _SIZE)
        return rows.swapaxes(3, 4).reshape(*x.shape, -1)

    targets = jnp.unstack((pixel_positions(height, width) + flow).astype(jnp.int32), axis=-1)
    x, y = (of_neighbours(target) + offsets for target, offsets in zip(targets, _OFFSETS, strict=True))
    found = (x >= 1) & (x <= width - 2) & (y >= 1) & (y <= height - 2)
    candidates = previous[jnp.arange(batch)[:, None, None, None], y * found, x * found]
    return jnp.where(found, candidates, current[..., None]) * of_neighbours(jnp.ones((1, height, width)))
