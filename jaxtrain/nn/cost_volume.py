"""How well each position of one map matches those near it in another."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

_REACH = 3
_SIZE = 2 * _REACH + 1


@partial(jax.jit, static_argnums=2)
def cost_volume(first: Array, second: Array, stride: int = 1) -> Array:
    """Two of (B, H, W, C) -> (B, H / stride, W / stride, 49): mean products, for displacements row by row."""
    # Channels first, because a sum over the last axis does not vectorise.
    first, second = (jnp.moveaxis(x[:, ::stride, ::stride], 3, 0) for x in (first, second))
    padded = jnp.pad(second, ((0, 0), (0, 0), (_REACH, _REACH), (_REACH, _REACH)))

    @partial(jax.checkpoint, prevent_cse=False)
    def displaced_by(index: Array) -> Array:
        window = lax.dynamic_slice(padded, (0, 0, *divmod(index, _SIZE)), first.shape, allow_negative_indices=False)
        return (first * window).mean(0)

    return jnp.moveaxis(lax.map(displaced_by, jnp.arange(_SIZE**2)), 0, 3)
