"""Learning rates as functions of the number of applied updates."""

import math

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from jaxtrain.errors import require_choice

# From the share of the decay that remains to the share of the rate that remains.
_DECAYS = {
    "poly": lambda remaining, schedule: remaining**schedule.power,
    "cosine": lambda remaining, schedule: jnp.sin(jnp.pi / 2 * remaining) ** 2,
    "constant": lambda remaining, schedule: jnp.ones_like(remaining),
}


def make_schedule(schedule: ConfigDict, lr: float, steps: int, scale: float = 1.0) -> optax.Schedule:
    """A linear warm-up from `min_lr` to `lr` and a decay back, `restarts` times over.

    `scale` shrinks the part of the rate above `min_lr`, for a parameter group.
    """
    require_choice("schedule.name", schedule.name, _DECAYS)
    period = math.ceil(steps / schedule.restarts)
    warmup = schedule.warmup_ratio * steps / schedule.restarts

    def rate(updates: ArrayLike) -> Array:
        position = jnp.asarray(updates) % period
        decayed = _DECAYS[schedule.name]((period + 1 - position) / (period + 1 - warmup), schedule)
        share = jnp.where(position < warmup, position / (warmup or 1), decayed)
        return schedule.min_lr + scale * (lr - schedule.min_lr) * share

    return rate
