"""Maxima and minima whose gradients follow one choice.

JAX's own find the winner again by comparing the inputs with the result. XLA may compute the inputs anew for that, with
other rounding, and then nothing is equal: the gradient is lost or, for a reduction, NaN.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def larger(a: Array, b: ArrayLike) -> Array:
    return jnp.where(a < b, b, a)


def smaller(a: Array, b: ArrayLike) -> Array:
    return jnp.where(a > b, b, a)


def largest(x: Array, axis: int) -> Array:
    return jnp.where(jax.nn.one_hot(x.argmax(axis), x.shape[axis], dtype=bool, axis=axis), x, 0).sum(axis)
