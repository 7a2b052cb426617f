"""Reductions over the few class channels of dense maps (B, C, H, W).

XLA's CPU reductions over so short an axis are several times slower than these spellings.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def channel_sum(x: Array) -> Array:
    """(B, H, W)."""
    ones = jnp.ones((len(x), 2, x.shape[1]), x.dtype)  # One row would be rewritten into a reduction.
    return jnp.matmul(ones, x.reshape(*x.shape[:2], -1), precision=lax.Precision.HIGHEST)[:, 0].reshape(x[:, 0].shape)


def argmax(x: Array) -> Array:
    """uint8 (B, H, W): the first of the largest channels."""
    best, *others = jnp.unstack(x, axis=1)
    index = jnp.zeros(best.shape, jnp.uint8)
    for channel, plane in enumerate(others, 1):
        index, best = jnp.where(plane > best, channel, index), jnp.maximum(best, plane)
    return index


@jax.custom_vjp
def log_softmax(x: Array) -> Array:
    """(B, C, H, W)."""
    shifted = x - x.max(1, keepdims=True)
    return shifted - jnp.log(channel_sum(jnp.exp(shifted)))[:, None]


log_softmax.defvjp(lambda x: (log_softmax(x),) * 2, lambda y, g: (g - jnp.exp(y) * channel_sum(g)[:, None],))
