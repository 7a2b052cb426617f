"""Trying an overflowing step again with a lower loss scale, instead of dropping its data."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxtrain.engine.step.gradients import is_finite
from jaxtrain.engine.step.precision import LossScale, LossScaler
from jaxtrain.engine.task import Loss, Params


class Attempt(NamedTuple):
    gradients: Params
    loss: Loss
    scale: LossScale  # The one that gave them.


def replayed(gradient_at: Callable[[Array], tuple[Params, Loss]], scaler: LossScaler, scale: LossScale) -> Attempt:
    """The last attempt. Each has the same data, keys and incoming state, and backs the scale off as a skip does."""

    def attempt_at(scale: LossScale) -> Attempt:
        return Attempt(*gradient_at(scale.value), scale)

    if scale.replays is None or scaler.backoff == 1:
        return attempt_at(scale)
    gradient_at = jax.jit(gradient_at)  # Traced once, for its shapes and for the loop.

    def worth_another(carry: tuple[Array, Attempt]) -> Array:
        tries, last = carry
        overflowed = ~is_finite(last.gradients, last.loss) & jnp.isfinite(last.loss.value)  # No scale mends a loss.
        left = (scaler.replays < 0) | jnp.less(last.scale.replays, scaler.replays)  # type: ignore[arg-type]
        return (tries == 0) | (overflowed & left & (tries <= scaler.replays_per_step))

    def attempt(carry: tuple[Array, Attempt]) -> tuple[Array, Attempt]:
        tries, last = carry
        lower = scaler.adjust(last.scale, jnp.bool_(False))._replace(replays=scale.replays + tries)  # type: ignore[operator]
        used = optax.tree.where(tries == 0, scale, lower)
        return tries + 1, attempt_at(used)

    gradients, loss = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(gradient_at, scale.value))
    return lax.while_loop(worth_another, attempt, (jnp.int32(0), Attempt(gradients, loss, scale)))[1]
