"""The gradient function of a loss, and wrappers that each add one feature to it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax

from jaxtrain.engine.task import Batch, Context, Loss, LossFunction, Objective, Params, PerExample, Sam
from jaxtrain.nn.behaviour import use_batch_norm_statistics
from jaxtrain.trees import Variables, with_leaves

# Takes the parameters to differentiate by, all variables, a batch and a context. Returns the gradients and the loss, in
# which every metric is an `Average` or a `PerExample`.
GradientFunction = Callable[[Params, Variables, Batch, Context], tuple[Params, Loss]]


def objective_gradient(objective: Objective, micro_batches: int, scale: Array) -> GradientFunction:
    """Returns the function that computes an objective's gradient over the global batch, at the loss scale `scale`."""
    gradient = scaled_gradient(objective.loss, scale)
    gradient = _with_gradient_penalty(gradient, objective.penalty, scale)
    gradient = _with_accumulation(gradient, micro_batches)
    gradient = _with_device_mean(gradient)
    gradient = _with_multiplier_and_norm(gradient, objective.multiplier)
    return _with_sam(gradient, objective.sam)


def is_finite(gradients: Params, loss: Loss) -> Array:
    """Returns whether a result of `objective_gradient` is finite. Under SAM, `grad_norm` covers the first pass."""
    return jnp.isfinite(jnp.stack([optax.tree.norm(gradients), loss.metrics["grad_norm"].total, loss.value])).all()


def scaled_gradient(loss_function: LossFunction, scale: Array) -> GradientFunction:
    """Differentiates `scale` times the loss, so that small fp16 gradients survive, and unscales the result."""

    def scaled_loss(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Array, Loss]:
        variables = variables | {"params": with_leaves(variables["params"], params)}
        loss = loss_function(variables, batch, replace(context, loss_scale=scale))
        value = loss.value.astype(jnp.float32)
        metrics = {name: as_metric(metric) for name, metric in loss.metrics.items()}
        return value * scale, Loss(value, metrics, dict(loss.mutable), loss.carry)

    def gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = jax.grad(scaled_loss, has_aux=True)(params, variables, batch, context)
        return jax.tree.map(lambda g: g / scale, gradients), loss

    return gradient


def _with_gradient_penalty(gradient: GradientFunction, weight: float, scale: Array) -> GradientFunction:
    """Adds the gradient of `weight * |g|`, which is `weight * H g / |g|`. Here g is the mean over all devices."""
    if not weight:
        return gradient

    def penalised_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, hessian_vector_product, loss = jax.vjp(
            lambda params: gradient(params, variables, batch, context), params, has_aux=True
        )
        mean_gradients = lax.pmean(gradients, context.axis) if context.axis else gradients
        [scaled_curvature] = hessian_vector_product(optax.tree.scale(scale, _unit_vector(mean_gradients)))
        return optax.tree.add_scale(gradients, weight / scale, scaled_curvature), loss

    return penalised_gradient


def _with_accumulation(gradient: GradientFunction, micro_batches: int) -> GradientFunction:
    """Averages over equal micro-batches in turn. Each sees the mutable collections that the previous one left."""
    if micro_batches == 1:
        return gradient

    def mean_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        def accumulate(so_far: tuple[Params, Variables], rows: tuple) -> tuple[tuple[Params, Variables], Loss]:
            total, variables = so_far
            micro_batch, keys, carry = rows
            gradients, loss = gradient(params, variables, micro_batch, replace(context, keys=keys, carry=carry))
            return (jax.tree.map(jnp.add, total, gradients), variables | dict(loss.mutable)), loss

        all_rows = (batch, context.keys, context.carry)
        split_rows = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), all_rows)
        zeros = jax.tree.map(jnp.zeros_like, params)
        (total, last_variables), losses = lax.scan(accumulate, (zeros, variables), split_rows)
        loss = Loss(
            value=losses.value.mean(),
            metrics=_merge_stacked_metrics(losses.metrics),
            mutable={collection: last_variables[collection] for collection in losses.mutable},
            carry=jax.tree.map(_concatenate_stacked, losses.carry),
        )
        return jax.tree.map(lambda g: g / micro_batches, total), loss

    return mean_gradient


def _with_device_mean(gradient: GradientFunction) -> GradientFunction:
    """Averages over the devices of the context's axis, after which they all hold the same values."""

    def mean_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = gradient(params, variables, batch, context)
        axis = context.axis
        if axis is None:
            return gradients, loss

        def gather(rows: Any) -> Any:
            return lax.all_gather(rows, axis, tiled=True)

        gradients, value, mutable = lax.pmean((gradients, loss.value, loss.mutable), axis)
        mutable = jax.tree.map(lambda mean, local: mean.astype(local.dtype), mutable, loss.mutable)
        metrics = _merge_metrics(loss.metrics, add=lambda x: lax.psum(x, axis), concatenate=gather)
        return gradients, Loss(value, metrics, mutable, gather(loss.carry))

    return mean_gradient


def _with_multiplier_and_norm(gradient: GradientFunction, multiplier: float) -> GradientFunction:
    """Multiplies the gradient, and adds the norm of the result to the metrics as `grad_norm`."""

    def measured_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        gradients, loss = gradient(params, variables, batch, context)
        gradients = optax.tree.scale(multiplier, gradients)
        return gradients, loss._replace(metrics={**loss.metrics, "grad_norm": as_metric(optax.tree.norm(gradients))})

    return measured_gradient


def _with_sam(gradient: GradientFunction, sam: Sam | None) -> GradientFunction:
    """Takes the gradient again after SAM's ascent step. The loss, metrics and mutable state are the first pass's."""
    if sam is None:
        return gradient

    def sam_gradient(params: Params, variables: Variables, batch: Batch, context: Context) -> tuple[Params, Loss]:
        first_gradients, loss = gradient(params, variables, batch, context)
        perturbed = optax.tree.add_scale(params, sam.radius, _unit_vector(sam.clip(first_gradients)))
        with use_batch_norm_statistics("running") if sam.running_statistics else nullcontext():
            gradients, perturbed_loss = gradient(perturbed, variables, batch, context)
        # The second loss is not returned, so NaN gradients are what makes the step skip if it is not finite.
        finite = jnp.isfinite(perturbed_loss.value)
        return optax.tree.where(finite, gradients, optax.tree.full_like(gradients, jnp.nan)), loss

    return sam_gradient


def as_metric(value: Any) -> Average | PerExample:
    """Wraps a plain value in an `Average`, which can be merged over devices, micro-batches and steps."""
    if isinstance(value, Average | PerExample):
        return value
    return Average.from_model_output(jnp.asarray(value, jnp.float32))


def pool_metrics(passes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merges the metrics of several passes into those of one."""
    return _merge_stacked_metrics(jax.tree.map(lambda *leaves: jnp.stack(leaves), *passes))


def _merge_stacked_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return _merge_metrics(metrics, add=lambda x: x.sum(0), concatenate=_concatenate_stacked)


def _merge_metrics(metrics: Mapping[str, Any], add: Callable, concatenate: Callable) -> dict[str, Any]:
    """Applies `add` to the total and the count of each `Average`, and `concatenate` to each `PerExample`'s values."""
    return {
        name: jax.tree.map(concatenate if isinstance(metric, PerExample) else add, metric)
        for name, metric in metrics.items()
    }


def _concatenate_stacked(stacked: Array) -> Array:
    """Reshapes (N, B, ...) to (N * B, ...)."""
    return lax.collapse(stacked, 0, 2)


def _unit_vector(gradients: Params) -> Params:
    return optax.tree.scale(1 / (optax.tree.norm(gradients) + 1e-12), gradients)
