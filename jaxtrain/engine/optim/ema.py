"""The exponential moving average (EMA) of the variables."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxtrain.engine.sweep import swept
from jaxtrain.errors import require_choice
from jaxtrain.patterns import matches
from jaxtrain.trees import named_leaves, with_leaves


@dataclass(frozen=True)
class PeriodicEmaSettings:
    """The config's `ema.periodic` section."""

    start: int
    every: int
    copy_every: int
    copy_until: int


@dataclass(frozen=True)
class EmaSettings:
    """The config's `ema` section."""

    ratio: float
    decay: float
    rule: str
    ramp: int
    periodic: PeriodicEmaSettings
    match: tuple[str, ...]


class Ema(NamedTuple):
    """The state of the EMA. Checkpoints store these field names."""

    updates: Array
    average: Any


def moving_average(decay: Callable[[Array], Array], patterns: Collection[str] = ("*",)) -> optax.GradientTransformation:
    """Returns a transformation that averages variables, where `optax.ema` averages updates.

    It computes `average += (1 - decay) * (variable - average)`, so a variable that never changes keeps its exact value.

    Args:
      decay: returns the decay of the n-th update, counted from 1.
      patterns: the variables (globs) to average. The others, and all that are not floats, are copied.
    """

    def init(variables: Any) -> Ema:
        return Ema(jnp.int32(0), jax.tree.map(jnp.copy, variables))

    def update(variables: Any, state: Any, params: Any = None) -> tuple[Any, Ema]:
        step_size = 1 - decay(state.updates.astype(float) + 1)
        previous = named_leaves(state.average)
        blended = {
            name: previous[name] + step_size * (value - previous[name])
            for name, value in named_leaves(variables).items()
            if jnp.issubdtype(value.dtype, jnp.floating) and matches(name, patterns)
        }
        average = with_leaves(variables, blended)
        return average, Ema(state.updates + 1, average)

    return optax.GradientTransformation(init, update)


def _periodic_decay(update: Array, final_decay: float, settings: EmaSettings) -> Array:
    """Follows Lightweight GAN: occasional copies (decay 0) early on, and later an average of every few updates."""
    periodic = settings.periodic
    index = update - 1
    copies = (index <= periodic.copy_until) & (index % periodic.copy_every == 2)
    averages = (index > periodic.start) & (index % periodic.every == 0)
    return jnp.where(copies, 0, jnp.where(averages, final_decay, 1))


# Each rule returns the decay of an update, which is counted from 1.
_DECAY_RULES: dict[str, Callable[[Array, float, EmaSettings], Array]] = {
    "warmup": lambda update, final_decay, settings: jnp.minimum(final_decay, (1 + update) / (10 + update)),
    "ramp": lambda update, final_decay, settings: -final_decay * jnp.expm1(-update / settings.ramp),
    "teacher": lambda update, final_decay, settings: jnp.minimum(final_decay, 1 - 1 / (update + 1)),
    "periodic": _periodic_decay,
}


def make_decay(settings: EmaSettings, steps: int) -> Callable[[Array], Array]:
    """Returns the EMA's decay as a function of the update's number, for a run of `steps` steps."""
    require_choice("ema.rule", settings.rule, _DECAY_RULES)
    final_decay = settings.decay or 1 - 1 / max(settings.ratio * steps, 1)
    return lambda update: _DECAY_RULES[settings.rule](update, swept(final_decay), settings)


def make_ema(settings: EmaSettings, steps: int) -> optax.GradientTransformation | None:
    """Returns the EMA of a run of `steps` steps, or None if the settings switch it off."""
    if not (settings.ratio or settings.decay):
        return None
    return moving_average(make_decay(settings, steps), settings.match)
