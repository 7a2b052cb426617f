"""The correlation cost volume of optical flow networks."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

_RADIUS = 3
_WINDOW = 2 * _RADIUS + 1


@partial(jax.jit, static_argnums=2)
def cost_volume(first: Array, second: Array, stride: int = 1) -> Array:
    """Correlates each position of `first` with a 7x7 window of `second`. Both are (B, H, W, C).

    Returns (B, H / stride, W / stride, 49): the mean over the channels of the product, for each displacement in
    row-major order.
    """
    # The channels go first, because a sum over the last axis does not vectorise.
    first, second = (jnp.moveaxis(x[:, ::stride, ::stride], 3, 0) for x in (first, second))
    padded = jnp.pad(second, ((0, 0), (0, 0), (_RADIUS, _RADIUS), (_RADIUS, _RADIUS)))

    @partial(jax.checkpoint, prevent_cse=False)
    def correlate(displacement: Array) -> Array:
        row, column = divmod(displacement, _WINDOW)
        shifted = lax.dynamic_slice(padded, (0, 0, row, column), first.shape, allow_negative_indices=False)
        return (first * shifted).mean(0)

    return jnp.moveaxis(lax.map(correlate, jnp.arange(_WINDOW**2)), 0, 3)
