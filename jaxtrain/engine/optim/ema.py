"""The exponential moving average of the variables."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.errors import require_choice
from jaxtrain.patterns import matches
from jaxtrain.trees import named_leaves, with_leaves


class Ema(NamedTuple):
    updates: Array
    average: Any


def moving_average(decay: Callable[[Array], Array], patterns: Collection[str] = ("*",)) -> optax.GradientTransformation:
    """Averages the float variables that match, and copies the others; `optax.ema` averages updates instead.

    `decay` gets the number of the update, from 1. A variable that never moves keeps its exact value.
    """

    def init(variables: Any) -> Ema:
        return Ema(jnp.int32(0), jax.tree.map(jnp.copy, variables))

    def update(variables: Any, state: Any, params: Any = None) -> tuple[Any, Ema]:
        rate = 1 - decay(state.updates.astype(float) + 1)
        old = named_leaves(state.average)
        blended = {
            name: old[name] + rate * (new - old[name])
            for name, new in named_leaves(variables).items()
            if jnp.issubdtype(new.dtype, jnp.floating) and matches(name, patterns)
        }
        average = with_leaves(variables, blended)
        return average, Ema(state.updates + 1, average)

    return optax.GradientTransformation(init, update)


def _periodic(update: Array, decay: float, settings: ConfigDict) -> Array:
    """Lightweight GAN's: occasional copies at first, and later an average of every few updates."""
    rule, earlier = settings.periodic, update - 1
    copies = (earlier <= rule.copy_until) & (earlier % rule.copy_every == 2)
    return jnp.where(copies, 0, jnp.where((earlier > rule.start) & (earlier % rule.every == 0), decay, 1))


# From the number of the update and the final decay to this update's decay.
_RULES: dict[str, Callable[[Array, float, ConfigDict], Array]] = {
    "warmup": lambda update, decay, settings: jnp.minimum(decay, (1 + update) / (10 + update)),
    "ramp": lambda update, decay, settings: -decay * jnp.expm1(-update / settings.ramp),
    "teacher": lambda update, decay, settings: jnp.minimum(decay, 1 - 1 / (update + 1)),
    "periodic": _periodic,
}


def make_decay(settings: ConfigDict, steps: int) -> Callable[[Array], Array]:
    require_choice("ema.rule", settings.rule, _RULES)
    final = settings.decay or 1 - 1 / max(settings.ratio * steps, 1)
    return lambda update: _RULES[settings.rule](update, final, settings)


def make_ema(config: ConfigDict) -> optax.GradientTransformation | None:
    settings = config.ema
    return (
        moving_average(make_decay(settings, config.steps), settings.match) if settings.ratio or settings.decay else None
    )
