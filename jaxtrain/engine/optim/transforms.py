"""Gradient transformations that optax lacks, or has in another form. Checkpoints store their states' field names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array


def remap_norm(function: Callable[[Array], Array]) -> optax.GradientTransformation:
    """Rescales the gradient to the global norm `function(norm)`. A zero gradient stays zero."""

    def rescale(gradients: optax.Updates, params: Any) -> optax.Updates:
        norm = optax.tree.norm(gradients)
        return optax.tree.scale(jnp.where(norm > 0, function(norm) / norm, 0), gradients)

    return optax.stateless(rescale)


def dampen(dampening: float) -> optax.GradientTransformation:
    """Scales every gradient but the first by 1 - `dampening`, as PyTorch's SGD does before its momentum."""
    return optax.scale_by_schedule(lambda updates: jnp.where(updates == 0, 1, 1 - dampening))


class _RateFactorState(NamedTuple):
    rate_factor: Array


def scale_by_rate_factor() -> optax.GradientTransformation:
    """Scales the updates by a factor in the optimiser's state, which the host can change without recompiling."""

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, _RateFactorState]:
        return optax.tree.scale(state.rate_factor, updates), state

    return optax.GradientTransformation(lambda params: _RateFactorState(jnp.float32(1)), update)


def rate_factor(state: optax.OptState) -> Array | float:
    """Returns the factor of `scale_by_rate_factor` from an optimiser's state, or 1.0 if its chain has none."""
    return optax.tree.get(state, "rate_factor", default=1.0)


def has_rate_factor(state: optax.OptState) -> bool:
    """An optimiser that `make_objective` did not build has none."""
    return isinstance(rate_factor(state), Array)


class _LookaheadState(NamedTuple):
    slow: optax.Params
    inner: optax.LookaheadState


def lookahead(
    optimizer: optax.GradientTransformation, period: int, alpha: float, late: bool = False
) -> optax.GradientTransformation:
    """Wraps `optax.lookahead` to keep the slow weights in its state, so that the model's variables keep their shape.

    If `late`, the slow weights and the count of updates start after the first update.
    """
    wrapped = optax.lookahead(optimizer, period, alpha)

    def init(params: optax.Params) -> _LookaheadState:
        inner = optax.LookaheadState(optimizer.init(params), steps_since_sync=jnp.int32(-1 if late else 0))
        slow = optax.tree.scale(1, params)  # The state is donated, so it must not share the parameters' buffers.
        return _LookaheadState(slow, inner)

    def update(gradients: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, _LookaheadState]:
        updates: Any
        updates, inner = wrapped.update(gradients, state.inner, optax.LookaheadParams(params, state.slow))
        has_not_started = state.inner.steps_since_sync < 0
        slow_updates = optax.tree.where(has_not_started, updates.fast, updates.slow)
        return updates.fast, _LookaheadState(optax.apply_updates(state.slow, slow_updates), inner)

    return optax.GradientTransformation(init, update)


def rectify(adaptive: optax.GradientTransformation, b1: float, b2: float) -> optax.GradientTransformation:
    """Applies RAdam's variance rectification (Liu et al., 2020) to an Adam-like rule.

    As in the paper, rho is the length of the simple moving average that approximates the second moment's EMA. While it
    is below 5, the update is plain momentum.
    """
    rho_inf = 2 / (1 - b2) - 1

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = adaptive.update(gradients, state, params)
        rho = rho_inf - 2 * state.count / jnp.expm1(-state.count * jnp.log1p(b2 - 1))
        rectification = jnp.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        momentum = optax.tree.bias_correction(state.mu, b1, state.count)
        return optax.tree.where(rho >= 5, optax.tree.scale(rectification, updates), momentum), state

    return optax.GradientTransformation(adaptive.init, update)
