"""Maxima and minima whose whole gradient goes to exactly one input, the first in case of a tie.

The gradients of `jnp.maximum` and `jnp.max` find the selected input by comparing the inputs with the result. XLA may
recompute the inputs for this with different rounding. Then none is equal, and the gradient is lost or, for `max`, NaN.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def select_maximum(a: Array, b: ArrayLike) -> Array:
    return jnp.where(a < b, b, a)


def select_minimum(a: Array, b: ArrayLike) -> Array:
    return jnp.where(a > b, b, a)


def select_max_along(x: Array, axis: int) -> Array:
    """Returns the maximum along an axis."""
    is_selected = jax.nn.one_hot(x.argmax(axis), x.shape[axis], dtype=bool, axis=axis)
    return jnp.where(is_selected, x, 0).sum(axis)
