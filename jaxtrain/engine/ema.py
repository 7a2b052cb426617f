"""The exponential moving average of the variables."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict


class Ema(NamedTuple):
    updates: Array
    average: Any


def moving_average(decay: optax.Schedule) -> optax.GradientTransformation:
    """Averages the variables that it is given; `optax.ema` averages updates instead.

    `decay` gets the number of the update, from 1. A variable that never moves keeps its exact value.
    """

    def init(variables: Any) -> Ema:
        return Ema(jnp.int32(0), jax.tree.map(jnp.copy, variables))

    def update(variables: Any, state: Any, params: Any = None) -> tuple[Any, Ema]:
        rate = 1 - decay(state.updates.astype(float) + 1)

        def blend(old: Array, new: Array) -> Array:
            return old + rate * (new - old) if jnp.issubdtype(new.dtype, jnp.floating) else new

        average = jax.tree.map(blend, state.average, variables)
        return average, Ema(state.updates + 1, average)

    return optax.GradientTransformation(init, update)


def warmup_decay(horizon: float) -> optax.Schedule:
    """A decay that follows the first updates closely and settles at an average over `horizon` of them."""
    return lambda update: jnp.minimum(1 - 1 / max(horizon, 1), (1 + update) / (10 + update))


def make_ema(config: ConfigDict) -> optax.GradientTransformation | None:
    return moving_average(warmup_decay(config.ema.ratio * config.steps)) if config.ema.ratio else None
