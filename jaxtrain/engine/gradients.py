"""The gradient function of a loss, and wrappers that each add one behaviour to it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jax import Array, lax

from jaxtrain.engine.task import Batch, Context, Loss, LossFunction, Variables
from jaxtrain.trees import with_leaves

Params = dict[str, Array]
# (parameters to differentiate, all variables, batch, context) -> gradients, and the loss with every metric an Average.
GradientFunction = Callable[[Params, Variables, Batch, Context], tuple[Params, Loss]]


def scaled_gradient(loss_function: LossFunction, scale: Array) -> GradientFunction:
    """Differentiates `scale` times the loss, so that small fp16 gradients survive, and undoes the scale."""

    def scaled_loss(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Array, Loss]:
        loss = loss_function(variables | {"params": with_leaves(variables["params"], params)}, batch, context)
        value = loss.value.astype(jnp.float32)
        return value * scale, Loss(value, {name: as_average(x) for name, x in loss.metrics.items()}, dict(loss.mutable))

    def gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = jax.grad(scaled_loss, has_aux=True)(params, variables, batch, context)
        return jax.tree.map(lambda g: g / scale, gradients), loss

    return gradient


def accumulated(gradient: GradientFunction, micro_batches: int) -> GradientFunction:
    """The mean over equal parts of the batch, taken in turn. Each sees the mutable state that the last one left."""
    if micro_batches == 1:
        return gradient

    def mean_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        def add(carry: tuple[Params, Variables], part: tuple[Batch, Array]) -> tuple[tuple[Params, Variables], Loss]:
            total, state = carry
            gradients, loss = gradient(params, state, part[0], context.replace(keys=part[1]))  # type: ignore[attr-defined]
            return (jax.tree.map(jnp.add, total, gradients), state | dict(loss.mutable)), loss

        parts = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), (batch, context.keys))
        (total, state), losses = lax.scan(add, (jax.tree.map(jnp.zeros_like, params), variables), parts)
        metrics = jax.tree.map(lambda x: x.sum(0), losses.metrics)
        loss = Loss(losses.value.mean(), metrics, {collection: state[collection] for collection in losses.mutable})
        return jax.tree.map(lambda g: g / micro_batches, total), loss

    return mean_gradient


def across_devices(gradient: GradientFunction, axis: str | None) -> GradientFunction:
    """The mean over the devices of a mapped axis, after which they all hold the same values."""
    if axis is None:
        return gradient

    def mean_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = gradient(params, variables, batch, context)
        gradients, value, mutable = lax.pmean((gradients, loss.value, loss.mutable), axis)
        mutable = jax.tree.map(lambda mean, own: mean.astype(own.dtype), mutable, loss.mutable)
        return gradients, Loss(value, lax.psum(loss.metrics, axis), mutable)

    return mean_gradient


def as_average(value: Any) -> Average:
    return value if isinstance(value, Average) else Average.from_model_output(jnp.asarray(value, jnp.float32))
