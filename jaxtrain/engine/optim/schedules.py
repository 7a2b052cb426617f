"""Learning-rate schedules, as functions of the number of applied updates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxtrain.engine.sweep import swept
from jaxtrain.errors import require_choice


@dataclass(frozen=True)
class OneCycleSettings:
    """The config's `schedule.onecycle` section."""

    peak: float
    shape: str
    start_divisor: float
    end_divisor: float
    momentum: tuple[float, ...]


@dataclass(frozen=True)
class ScheduleSettings:
    """The config's `schedule` section."""

    name: str
    warmup_ratio: float
    warmup_start: float
    warmup_power: float
    rest_ratio: float
    min_lr: float
    final_ratio: float
    restarts: int
    per_epoch: bool
    power: float
    gamma: float
    every: int
    milestones: tuple[int, ...]
    onecycle: OneCycleSettings


class _Time(NamedTuple):
    """A position within one cycle of a schedule. All three are in updates, or all in epochs."""

    now: Array
    decay_start: float
    decay_end: float

    def remaining(self, overshoot: int = 0) -> Array:
        """Returns the fraction of the decay that is still ahead, if it ends `overshoot` after `decay_end`."""
        end = self.decay_end + overshoot
        return jnp.clip((swept(end) - self.now) / swept((end - self.decay_start) or 1), 0, 1)


def _cosine_ramp(fraction: Array) -> Array:
    """Returns (1 - cos(pi * fraction)) / 2, in a form that stays accurate near 0."""
    return jnp.sin(jnp.pi / 2 * fraction) ** 2


def _multicosine(time: _Time, schedule: ScheduleSettings) -> Array:
    """Decays along a half cosine from each milestone to the following one."""
    milestones = sorted(milestone for milestone in schedule.milestones if time.decay_start < milestone < time.decay_end)
    boundaries = jnp.array([swept(time.decay_start), *milestones, swept(time.decay_end)])
    segment = (time.now[..., None] >= boundaries[1:-1]).sum(-1)
    remaining = (boundaries[segment + 1] - time.now) / jnp.maximum(jnp.diff(boundaries)[segment], 1e-9)
    return _cosine_ramp(jnp.clip(remaining, 0, 1))


def _multistep(time: _Time, schedule: ScheduleSettings) -> Array:
    milestones_passed = (time.now[..., None] >= jnp.array(schedule.milestones)).sum(-1)
    return schedule.gamma**milestones_passed


# Each returns the fraction of the peak learning rate (above `min_lr`) that is left. `poly` and `cosine` follow AOT, in
# which the decay would reach zero one update after the end.
_DECAYS: dict[str, Callable[[_Time, ScheduleSettings], Array]] = {
    "poly": lambda time, schedule: time.remaining(overshoot=1) ** schedule.power,
    "cosine": lambda time, schedule: _cosine_ramp(time.remaining(overshoot=1)),
    "half_cosine": lambda time, schedule: _cosine_ramp(time.remaining()),
    "whole_cosine": lambda time, schedule: _cosine_ramp(time._replace(decay_start=0).remaining()),
    "multicosine": _multicosine,
    "linear": lambda time, schedule: time.remaining(),
    "constant": lambda time, schedule: jnp.ones(time.now.shape),
    "step": lambda time, schedule: schedule.gamma ** (time.now // schedule.every),
    "multistep": _multistep,
}
_ONE_CYCLE_SHAPES: dict[str, Callable[[Array], Array]] = {"cosine": _cosine_ramp, "linear": lambda fraction: fraction}


def make_schedule(
    schedule: ScheduleSettings, lr: float, steps: int, scale: float = 1.0, steps_per_epoch: float = 1.0
) -> optax.Schedule:
    """Returns a learning-rate schedule: `restarts` cycles of a warm-up and a decay to `min_lr`, or else onecycle.

    Args:
      schedule: the shape of the schedule.
      lr: the peak learning rate.
      steps: the number of updates that the schedule spans.
      scale: a parameter group's factor on the part of the learning rate above `min_lr`.
      steps_per_epoch: the number of updates in an epoch, for a schedule that decays once per epoch.
    """
    require_choice("schedule.name", schedule.name, [*_DECAYS, "onecycle"])
    if schedule.name == "onecycle":
        initial_lr = scale * lr / schedule.onecycle.start_divisor
        final_lr = initial_lr / schedule.onecycle.end_divisor
        return _one_cycle(schedule.onecycle, steps, initial_lr, scale * lr, final_lr)

    cycle_length = math.ceil(steps / schedule.restarts)
    time_unit = steps_per_epoch if schedule.per_epoch else 1
    warmup = schedule.warmup_ratio * steps / schedule.restarts
    if schedule.name not in ("poly", "cosine"):  # AOT's two schedules keep the fraction of an update.
        warmup = int(warmup + 1e-9)
    decay_end = cycle_length * (1 - schedule.rest_ratio)
    lr_range = scale * (lr - schedule.min_lr)
    peak_lr = schedule.min_lr + lr_range

    def learning_rate(updates: ArrayLike) -> Array:
        position = jnp.asarray(updates)
        if schedule.restarts > 1:
            position = position % swept(cycle_length, np.int32)
        time = _Time(position // time_unit, warmup / time_unit, decay_end / time_unit)
        decay_fraction = _DECAYS[schedule.name](time, schedule)
        if schedule.final_ratio:
            decay_fraction = schedule.final_ratio + (1 - schedule.final_ratio) * decay_fraction
        in_warmup = position < swept(warmup)
        warmup_fraction = (position / swept(warmup or 1)) ** schedule.warmup_power
        fraction = jnp.where(in_warmup, warmup_fraction, decay_fraction)
        if schedule.warmup_start < 0:
            return swept(schedule.min_lr) + swept(lr_range) * fraction
        lowest_lr = jnp.where(in_warmup, swept(schedule.warmup_start * peak_lr), swept(schedule.min_lr))
        return lowest_lr + (swept(peak_lr) - lowest_lr) * fraction

    return learning_rate


def make_momentum_schedule(schedule: ScheduleSettings, steps: int) -> optax.Schedule | None:
    """Returns onecycle's momentum, which falls while the learning rate rises, or None for a constant momentum."""
    if schedule.name != "onecycle" or not schedule.onecycle.momentum:
        return None
    low, high = schedule.onecycle.momentum
    return _one_cycle(schedule.onecycle, steps, high, low, high)


def _one_cycle(cycle: OneCycleSettings, steps: int, start: float, middle: float, end: float) -> optax.Schedule:
    """Goes from `start` to `middle` to `end` as PyTorch's OneCycleLR does, which is one update ahead of optax's."""
    require_choice("schedule.onecycle.shape", cycle.shape, _ONE_CYCLE_SHAPES)
    ramp = _ONE_CYCLE_SHAPES[cycle.shape]
    turning_point = max(cycle.peak * steps - 1, 0)
    last_update = steps - 1

    def value(updates: ArrayLike) -> Array:
        last = swept(last_update, np.int32)
        now = jnp.minimum(updates, last)
        before_turn = swept(start) + swept(middle - start) * ramp(now / swept(turning_point or 1))
        after_turn = swept(end) + swept(middle - end) * ramp((last - now) / swept((last_update - turning_point) or 1))
        return jnp.where(now <= swept(turning_point), before_turn, after_turn)

    return value
