"""Activations that keep as little as they can for the backward pass.

The rectifiers' derivatives read their output, which the next layer keeps anyway. The smooth ones keep only their input.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.fusion import computed_once


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rectified(ceiling: float | None, x: Array) -> Array:
    return jnp.clip(x, 0, ceiling)


@_rectified.defjvp
def _rectified_derivative(ceiling: float | None, inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = computed_once(_rectified(ceiling, *inputs))
    return y, jnp.where(y > 0 if ceiling is None else (y > 0) & (y < ceiling), *tangents, 0)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def leaky_relu(x: Array, slope: float) -> Array:
    return jnp.maximum(x, slope * x)


@leaky_relu.defjvp
def _leaky_derivative(slope: float, inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = computed_once(leaky_relu(*inputs, slope))
    return y, jnp.where(y > 0, *tangents, slope * tangents[0])


relu, relu6 = partial(_rectified, None), partial(_rectified, 6)
silu = jax.checkpoint(jax.nn.silu, prevent_cse=False)
gelu = jax.checkpoint(lambda x: x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5)), prevent_cse=False)
