"""Learning rates as functions of the number of applied updates."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from jaxtrain.errors import require_choice


class _Time(NamedTuple):
    """Within one period of a schedule, in updates or in epochs."""

    now: Array
    warmup: float
    period: float

    def remaining(self, overshoot: int = 0) -> Array:
        """The share of the decay that is still ahead, if it ends so long after the period."""
        end = self.period + overshoot
        return jnp.clip((end - self.now) / ((end - self.warmup) or 1), 0, 1)


def _eased(share: Array) -> Array:
    return jnp.sin(jnp.pi / 2 * share) ** 2


def _between_milestones(time: _Time, schedule: ConfigDict) -> Array:
    """The share that is still ahead of the stretch from one milestone to the next."""
    ends = jnp.array(
        [time.warmup, *sorted(x for x in schedule.milestones if time.warmup < x < time.period), time.period]
    )
    stretch = (time.now[..., None] >= ends[1:-1]).sum(-1)
    return jnp.clip((ends[stretch + 1] - time.now) / jnp.maximum(jnp.diff(ends)[stretch], 1e-9), 0, 1)


# Each gives the share of the rate that remains. `poly` and `cosine` are AOT's, which stop just short of zero.
_DECAYS: dict[str, Callable[[_Time, ConfigDict], Array]] = {
    "poly": lambda time, schedule: time.remaining(overshoot=1) ** schedule.power,
    "cosine": lambda time, schedule: _eased(time.remaining(overshoot=1)),
    "half_cosine": lambda time, schedule: _eased(time.remaining()),
    "whole_cosine": lambda time, schedule: _eased(time._replace(warmup=0).remaining()),
    "multicosine": lambda time, schedule: _eased(_between_milestones(time, schedule)),
    "linear": lambda time, schedule: time.remaining(),
    "constant": lambda time, schedule: jnp.ones(time.now.shape),
    "step": lambda time, schedule: schedule.gamma ** (time.now // schedule.every),
    "multistep": lambda time, schedule: (
        schedule.gamma ** (time.now[..., None] >= jnp.array(schedule.milestones)).sum(-1)
    ),
}
_LEGS: dict[str, Callable[[Array], Array]] = {"cosine": _eased, "linear": lambda share: share}


def make_schedule(
    schedule: ConfigDict, lr: float, steps: int, scale: float = 1.0, steps_per_epoch: float = 1.0
) -> optax.Schedule:
    """A warm-up to `lr` and a decay to `min_lr`, `restarts` times over; or one cycle.

    `scale` shrinks the part of the rate above `min_lr`, for a parameter group.
    """
    require_choice("schedule.name", schedule.name, [*_DECAYS, "onecycle"])
    if schedule.name == "onecycle":
        start = scale * lr / schedule.onecycle.start_divisor
        return _one_cycle(schedule.onecycle, steps, start, scale * lr, start / schedule.onecycle.end_divisor)
    period, unit = math.ceil(steps / schedule.restarts), steps_per_epoch if schedule.per_epoch else 1
    warmup = schedule.warmup_ratio * steps / schedule.restarts
    warmup = warmup if schedule.name in ("poly", "cosine") else int(warmup + 1e-9)

    end, top = period * (1 - schedule.rest_ratio), schedule.min_lr + scale * (lr - schedule.min_lr)

    def rate(updates: ArrayLike) -> Array:
        position = jnp.asarray(updates) % period if schedule.restarts > 1 else jnp.asarray(updates)
        decayed = _DECAYS[schedule.name](_Time(position // unit, warmup / unit, end / unit), schedule)
        warming = position < warmup
        share = jnp.where(warming, (position / (warmup or 1)) ** schedule.warmup_power, decayed)
        if schedule.warmup_start < 0:
            return schedule.min_lr + scale * (lr - schedule.min_lr) * share
        lowest = jnp.where(warming, schedule.warmup_start * top, schedule.min_lr)
        return lowest + (top - lowest) * share

    return rate


def cycled_momentum(schedule: ConfigDict, steps: int) -> optax.Schedule | None:
    """Under `onecycle` it moves against the rate."""
    if schedule.name != "onecycle" or not schedule.onecycle.momentum:
        return None
    low, high = schedule.onecycle.momentum
    return _one_cycle(schedule.onecycle, steps, high, low, high)


def _one_cycle(cycle: ConfigDict, steps: int, start: float, middle: float, end: float) -> optax.Schedule:
    """PyTorch's, which turns and ends one update before optax's."""
    require_choice("schedule.onecycle.shape", cycle.shape, _LEGS)
    turn, leg = max(cycle.peak * steps - 1, 0), _LEGS[cycle.shape]

    def value(updates: ArrayLike) -> Array:
        now = jnp.minimum(updates, steps - 1)
        rising = start + (middle - start) * leg(now / (turn or 1))
        falling = end + (middle - end) * leg((steps - 1 - now) / ((steps - 1 - turn) or 1))
        return jnp.where(now <= turn, rising, falling)

    return value
