"""The gradient function of a loss, and wrappers that each add one behaviour to it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax

from jaxtrain.engine.task import Batch, Context, Loss, LossFunction, Objective, Params, PerExample, Sam
from jaxtrain.nn.behaviour import normalising_by
from jaxtrain.trees import Variables, with_leaves

# (parameters to differentiate, all variables, batch, context) -> gradients, and the loss with no plain scalar metric.
GradientFunction = Callable[[Params, Variables, Batch, Context], tuple[Params, Loss]]


def objective_gradient(objective: Objective, micro_batches: int, scale: Array) -> GradientFunction:
    gradient = penalised(scaled_gradient(objective.loss, scale), objective.penalty, scale)
    gradient = across_devices(accumulated(gradient, micro_batches))
    return sharpness_aware(multiplied_and_measured(gradient, objective.multiplier), objective.sam)


def is_finite(gradients: Params, loss: Loss) -> Array:
    """Of what `objective_gradient` gives."""
    return jnp.isfinite(jnp.stack([optax.tree.norm(gradients), loss.metrics["grad_norm"].total, loss.value])).all()


def scaled_gradient(loss_function: LossFunction, scale: Array) -> GradientFunction:
    """Differentiates `scale` times the loss, so that small fp16 gradients survive, and undoes the scale."""

    def scaled_loss(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Array, Loss]:
        variables = variables | {"params": with_leaves(variables["params"], params)}
        loss = loss_function(variables, batch, replace(context, loss_scale=scale))
        value = loss.value.astype(jnp.float32)
        metrics = {name: as_metric(x) for name, x in loss.metrics.items()}
        return value * scale, Loss(value, metrics, dict(loss.mutable), loss.carry)

    def gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = jax.grad(scaled_loss, has_aux=True)(params, variables, batch, context)
        return jax.tree.map(lambda g: g / scale, gradients), loss

    return gradient


def penalised(gradient: GradientFunction, weight: float, scale: Array) -> GradientFunction:
    """Adds the gradient of `weight` times the gradient's norm: the Hessian times its direction over all devices."""
    if not weight:
        return gradient

    def with_penalty(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, hessian_times, loss = jax.vjp(lambda x: gradient(x, variables, batch, context), params, has_aux=True)
        shared = lax.pmean(gradients, context.axis) if context.axis else gradients
        [curvature] = hessian_times(optax.tree.scale(scale, _direction(shared)))
        return optax.tree.add_scale(gradients, weight / scale, curvature), loss

    return with_penalty


def accumulated(gradient: GradientFunction, micro_batches: int) -> GradientFunction:
    """The mean over equal parts of the batch, taken in turn. Each sees the mutable state that the last one left."""
    if micro_batches == 1:
        return gradient

    def mean_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        def add(carry: tuple[Params, Variables], part: tuple) -> tuple[tuple[Params, Variables], Loss]:
            total, state = carry
            gradients, loss = gradient(params, state, part[0], replace(context, keys=part[1], carry=part[2]))
            return (jax.tree.map(jnp.add, total, gradients), state | dict(loss.mutable)), loss

        by_row = batch, context.keys, context.carry
        parts = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), by_row)
        (total, state), losses = lax.scan(add, (jax.tree.map(jnp.zeros_like, params), variables), parts)
        mutable = {collection: state[collection] for collection in losses.mutable}
        loss = Loss(losses.value.mean(), _unstacked(losses.metrics), mutable, jax.tree.map(_joined, losses.carry))
        return jax.tree.map(lambda g: g / micro_batches, total), loss

    return mean_gradient


def across_devices(gradient: GradientFunction) -> GradientFunction:
    """The mean over the devices of the context's axis, after which they all hold the same values."""

    def mean_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = gradient(params, variables, batch, context)
        if (axis := context.axis) is None:
            return gradients, loss
        gradients, value, mutable = lax.pmean((gradients, loss.value, loss.mutable), axis)
        mutable = jax.tree.map(lambda mean, own: mean.astype(own.dtype), mutable, loss.mutable)
        metrics = _merged(loss.metrics, lambda x: lax.psum(x, axis), lambda x: lax.all_gather(x, axis, tiled=True))
        return gradients, Loss(value, metrics, mutable, lax.all_gather(loss.carry, axis, tiled=True))

    return mean_gradient


def multiplied_and_measured(gradient: GradientFunction, multiplier: float) -> GradientFunction:
    """Reports the multiplied gradient's norm."""

    def measured(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = gradient(params, variables, batch, context)
        gradients = optax.tree.scale(multiplier, gradients)
        return gradients, loss._replace(metrics={**loss.metrics, "grad_norm": as_metric(optax.tree.norm(gradients))})

    return measured


def sharpness_aware(gradient: GradientFunction, sam: Sam | None) -> GradientFunction:
    """The gradient a little way uphill, with the loss, metrics and mutable state of where it set out."""
    if sam is None:
        return gradient

    def uphill_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        first, loss = gradient(params, variables, batch, context)
        uphill = optax.tree.add_scale(params, sam.radius, _direction(sam.clip(first)))
        with normalising_by("running") if sam.running_statistics else nullcontext():
            second, loss_there = gradient(uphill, variables, batch, context)
        return optax.tree.where(jnp.isfinite(loss_there.value), second, optax.tree.full_like(second, jnp.nan)), loss

    return uphill_gradient


def as_metric(value: Any) -> Average | PerExample:
    if isinstance(value, Average | PerExample):
        return value
    return Average.from_model_output(jnp.asarray(value, jnp.float32))


def pooled(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Several passes' metrics as one's."""
    return _unstacked(jax.tree.map(lambda *x: jnp.stack(x), *reports))


def _unstacked(metrics: Any) -> dict[str, Any]:
    return _merged(metrics, add=lambda x: x.sum(0), join=_joined)


def _joined(parts: Array) -> Array:
    return lax.collapse(parts, 0, 2)


def _direction(gradients: Params) -> Params:
    return optax.tree.scale(1 / (optax.tree.norm(gradients) + 1e-12), gradients)


def _merged(metrics: Any, add: Callable, join: Callable) -> dict[str, Any]:
    return {name: jax.tree.map(join if isinstance(x, PerExample) else add, x) for name, x in metrics.items()}
