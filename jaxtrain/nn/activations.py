"""Activation functions that save as little as possible for the backward pass.

The derivatives of the ReLU variants read only their output, which the next layer saves anyway. The smooth activations
save only their input, and recompute the rest.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.fusion import fusion_barrier


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _clipped_relu(ceiling: float | None, x: Array) -> Array:
    return jnp.clip(x, 0, ceiling)


@_clipped_relu.defjvp
def _clipped_relu_jvp(ceiling: float | None, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    y = fusion_barrier(_clipped_relu(ceiling, x))
    is_linear = y > 0
    if ceiling is not None:
        is_linear &= y < ceiling
    return y, jnp.where(is_linear, dx, 0)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def leaky_relu(x: Array, slope: float) -> Array:
    return jnp.maximum(x, slope * x)


@leaky_relu.defjvp
def _leaky_relu_jvp(slope: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    y = fusion_barrier(leaky_relu(x, slope))
    return y, jnp.where(y > 0, dx, slope * dx)


def _exact_gelu(x: Array) -> Array:
    return x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5))


relu = partial(_clipped_relu, None)
relu6 = partial(_clipped_relu, 6)
silu = jax.checkpoint(jax.nn.silu, prevent_cse=False)
gelu = jax.checkpoint(_exact_gelu, prevent_cse=False)
