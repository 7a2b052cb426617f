"""The optax transformations that optax lacks, or has in another shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array


def remap_norm(function: Callable[[Array], Array]) -> optax.GradientTransformation:
    """Gives the gradient the norm `function(norm)`. Zero stays zero."""

    def remapped(gradients: optax.Updates, params: Any) -> optax.Updates:
        norm = optax.tree.norm(gradients)
        return optax.tree.scale(jnp.where(norm > 0, function(norm) / norm, 0), gradients)

    return optax.stateless(remapped)


def dampen(dampening: float) -> optax.GradientTransformation:
    """PyTorch's: every gradient but the first enters the momentum at 1 - `dampening`."""
    return optax.scale_by_schedule(lambda updates: jnp.where(updates == 0, 1, 1 - dampening))


class _RateFactor(NamedTuple):
    rate_factor: Array


def adjustable_rate() -> optax.GradientTransformation:
    """Scales the updates by a number in the state, which the host can change without compiling anything."""

    def update(updates: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, _RateFactor]:
        return optax.tree.scale(state.rate_factor, updates), state

    return optax.GradientTransformation(lambda params: _RateFactor(jnp.float32(1)), update)


def rate_factor(state: optax.OptState) -> Array | float:
    return optax.tree.get(state, "rate_factor", default=1.0)


class _Lookahead(NamedTuple):
    slow: optax.Params
    inner: optax.LookaheadState


def lookahead(
    optimizer: optax.GradientTransformation, period: int, alpha: float, late: bool = False
) -> optax.GradientTransformation:
    """`optax.lookahead` with the slow weights in its state, so that the model's variables keep their shape.

    If `late`, the slow weights and the count start after the first update.
    """
    wrapped = optax.lookahead(optimizer, period, alpha)

    def init(params: optax.Params) -> _Lookahead:
        inner = optax.LookaheadState(optimizer.init(params), steps_since_sync=jnp.int32(-late))
        return _Lookahead(optax.tree.scale(1, params), inner)  # A copy, because the state is donated.

    def update(gradients: optax.Updates, state: Any, params: Any = None) -> tuple[optax.Updates, _Lookahead]:
        changes: Any
        changes, inner = wrapped.update(gradients, state.inner, optax.LookaheadParams(params, state.slow))
        of_slow = optax.tree.where(state.inner.steps_since_sync < 0, changes.fast, changes.slow)
        return changes.fast, _Lookahead(optax.apply_updates(state.slow, of_slow), inner)

    return optax.GradientTransformation(init, update)


def rectified(adaptive: optax.GradientTransformation, b1: float, b2: float) -> optax.GradientTransformation:
    """RAdam's correction (Liu et al., 2020) of an Adam-like rule: plain momentum while the variance is uncertain."""
    longest = 2 / (1 - b2) - 1

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        changes, state = adaptive.update(gradients, state, params)
        length = longest - 2 * state.count / jnp.expm1(-state.count * jnp.log1p(b2 - 1))
        factor = jnp.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
        momentum = optax.tree.bias_correction(state.mu, b1, state.count)
        return optax.tree.where(length >= 5, optax.tree.scale(factor, changes), momentum), state

    return optax.GradientTransformation(adaptive.init, update)
