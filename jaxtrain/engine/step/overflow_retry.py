"""Retrying a step that overflows in fp16 with a lower loss scale, instead of dropping its batch."""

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
    """The gradients and the loss at one loss scale."""

    gradients: Params
    loss: Loss
    scale: LossScale


def retry_on_overflow(
    gradient_at: Callable[[Array], tuple[Params, Loss]], scaler: LossScaler, scale: LossScale
) -> Attempt:
    """Calls `gradient_at(scale)` until it does not overflow or the retries are used up, and returns the last attempt.

    Every attempt has the same batch, keys and state. Each retry lowers the scale as a skipped step would.
    """

    def attempt_at(scale: LossScale) -> Attempt:
        return Attempt(*gradient_at(scale.value), scale)

    earlier_retries = scale.replays
    if earlier_retries is None or scaler.backoff == 1:
        return attempt_at(scale)
    gradient_at = jax.jit(gradient_at)  # The shapes and the loop then share one trace.

    def should_attempt(loop_state: tuple[Array, Attempt]) -> Array:
        attempts, last = loop_state
        # A lower scale cannot help if the loss itself is not finite.
        overflowed = ~is_finite(last.gradients, last.loss) & jnp.isfinite(last.loss.value)
        assert last.scale.replays is not None
        run_has_retries = (scaler.replays < 0) | jnp.less(last.scale.replays, scaler.replays)
        return (attempts == 0) | (overflowed & run_has_retries & (attempts <= scaler.replays_per_step))

    def attempt(loop_state: tuple[Array, Attempt]) -> tuple[Array, Attempt]:
        attempts, last = loop_state
        lower_scale = scaler.adjust(last.scale, finite=jnp.bool_(False))._replace(replays=earlier_retries + attempts)
        next_scale = optax.tree.where(attempts == 0, scale, lower_scale)
        return attempts + 1, attempt_at(next_scale)

    # The first attempt is inside the loop too, so that the program holds the network only once.
    shapes = jax.eval_shape(gradient_at, scale.value)
    gradients, loss = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    _, last_attempt = lax.while_loop(should_attempt, attempt, (jnp.int32(0), Attempt(gradients, loss, scale)))
    return last_attempt
