"""Activations that keep as little as they can for the backward pass.

The rectifiers' derivatives read their output, which the next layer keeps anyway. The smooth ones keep only their input.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@jax.custom_jvp
def relu6(x: Array) -> Array:
    return jnp.clip(x, 0, 6)


relu.defjvps(lambda tangent, y, x: jnp.where(y > 0, tangent, 0))
relu6.defjvps(lambda tangent, y, x: jnp.where((y > 0) & (y < 6), tangent, 0))

silu = jax.checkpoint(jax.nn.silu, prevent_cse=False)
gelu = jax.checkpoint(lambda x: x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5)), prevent_cse=False)
