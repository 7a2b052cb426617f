"""The pure training step, written for one device."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxtrain.engine.optim.transforms import rate_factor
from jaxtrain.engine.step.gradients import as_metric, is_finite, objective_gradient, pool_metrics
from jaxtrain.engine.step.overflow_retry import retry_on_overflow
from jaxtrain.engine.step.precision import LossScale
from jaxtrain.engine.step.state import ObjectiveState, Plan, TrainState, random_keys, trained_parameters
from jaxtrain.engine.sweep import swept
from jaxtrain.engine.task import Batch, Context, Loss, Params
from jaxtrain.patterns import matches
from jaxtrain.trees import Variables, with_leaves

Metrics = dict[str, Any]
"""A step's metrics by name. A `clu.metrics.Average` is logged as its mean since the last log, a scalar as it is."""

_Outcome = tuple[TrainState, Metrics, LossScale]  # The loss scale is the one that the last gradient was taken at.


def train_step(
    plan: Plan, state: TrainState, batch: Batch, phase: Hashable = None, axis: str | None = None
) -> tuple[TrainState, Metrics]:
    """Runs one training step: each objective's updates in order, and then the EMA's.

    The function is pure, and is meant to go under `jax.jit`, `jax.shard_map` or `jax.pmap`. An update whose loss or
    gradients are not finite is skipped, which leaves the variables and the optimiser state as they were.

    Args:
      plan: the static description of the step.
      state: the result of `init_state` or of the previous step.
      batch: this device's share of the global batch.
      phase: a static value, usually `task.phase(step)`. The loss gets it, and it selects the paused parameters.
      axis: the name of the mapped device axis over which to average, or None on a single device.

    Returns:
      The new state and the metrics. Those of the loss, `loss` and `grad_norm` are `clu.metrics.Average`s, and `lr`,
      `loss_scale` and the count `skipped` are scalars. All objectives but the last prefix theirs with `NAME/`.

    Example:
      >>> import functools, jax, jax.numpy as jnp, optax, jaxtrain
      >>> def loss(variables, batch, context):
      ...     return jaxtrain.Loss(((variables["params"]["bias"] - batch["target"]) ** 2).mean())
      >>> plan = jaxtrain.Plan({"fit": jaxtrain.Objective(loss, optax.sgd(0.25))})
      >>> state = jaxtrain.init_state(plan, {"params": {"bias": jnp.float32(0)}})
      >>> step = jax.jit(functools.partial(jaxtrain.train_step, plan))
      >>> state, metrics = step(state, {"target": jnp.ones(4)})
      >>> float(metrics["loss"].compute()), float(state.variables["params"]["bias"])
      (1.0, 0.5)
    """
    context = make_context(plan, state, batch, phase, axis)
    metrics: Metrics = {}
    any_update_applied = jnp.bool_(False)
    for name, objective in plan.objectives.items():
        before = state.objectives[name]
        with jax.default_matmul_precision(plan.matmul_precision):
            state, objective_metrics, scale = _run_objective(plan, name, state, batch, context)
        after = state.objectives[name]
        any_update_applied |= after.updates > before.updates

        objective_metrics["skipped"] = objective.attempts(state.step + 1) - after.updates
        objective_metrics["loss_scale"] = scale.value
        if scale.replays is not None:
            objective_metrics["replays"] = scale.replays
        if objective.learning_rate:
            objective_metrics["lr"] = objective.learning_rate(before.updates) * rate_factor(before.optimizer)
        prefix = metric_prefix(plan.objectives, name)
        metrics |= {prefix + key: value for key, value in objective_metrics.items()}

    ema = None
    if plan.ema:
        _, updated_ema = plan.ema.update(state.variables, state.ema)
        ema = optax.tree.where(any_update_applied, updated_ema, state.ema)
    return state._replace(step=state.step + 1, ema=ema), metrics


def metric_prefix(objectives: Iterable[str], name: str) -> str:
    """Returns what precedes an objective's metrics. The last objective has no prefix, so `train/loss` is its loss."""
    return "" if name == list(objectives)[-1] else f"{name}/"


def make_context(plan: Plan, state: TrainState, batch: Batch, phase: Hashable, axis: str | None) -> Context:
    """Builds a step's context. An example's key depends on its index in the whole run, not on its device."""
    local_size = len(jax.tree.leaves(batch)[0])
    device = lax.axis_index(axis) if axis else 0
    device_count = lax.axis_size(axis) if axis else 1
    example_indices = (state.step * device_count + device) * local_size + jnp.arange(local_size)
    root_keys = random_keys(swept(plan.seed, np.int32))
    return Context(
        step=state.step,
        keys=jax.vmap(jax.random.fold_in, (None, 0))(root_keys["examples"], example_indices),
        shared_key=jax.random.fold_in(root_keys["steps"], state.step),
        ema=state.ema.average if plan.ema else None,
        phase=phase,
        axis=axis,
        loss_weights={
            name: objective_state.balance.values
            for name, objective_state in state.objectives.items()
            if objective_state.balance
        },
        carry=jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, device * local_size, local_size), state.carry),
    )


def _run_objective(plan: Plan, name: str, state: TrainState, batch: Batch, context: Context) -> _Outcome:
    """Makes all of one objective's updates in this step: `repeats` of them if it is due, and otherwise none."""
    objective = plan.objectives[name]

    def run_updates(state: TrainState) -> _Outcome:
        metrics_by_repeat = []
        for repeat in range(objective.repeats):
            state, metrics, scale = _update(plan, name, state, batch, replace(context, repeat=repeat))
            metrics_by_repeat.append(metrics)
        return state, pool_metrics(metrics_by_repeat), scale

    if objective.every == 1:
        return run_updates(state)
    _, metric_shapes, _ = jax.eval_shape(run_updates, state)
    empty_metrics = optax.tree.zeros_like(metric_shapes)  # An average with a count of 0 leaves the logged mean alone.

    def sit_out(state: TrainState) -> _Outcome:
        return state, empty_metrics, state.objectives[name].loss_scale

    return lax.cond(state.step % objective.every == 0, run_updates, sit_out, state)


def _update(plan: Plan, name: str, state: TrainState, batch: Batch, context: Context) -> _Outcome:
    """Takes one objective's gradient, and applies it if it is finite."""
    objective = plan.objectives[name]
    before = state.objectives[name]
    params = trained_parameters(objective, state.variables)
    # A set's order would differ between processes, and so would the program and its key in the compilation cache.
    paused_names = [key for key in params if matches(key, objective.paused.get(context.phase, ()))]
    active_params = {key: value for key, value in params.items() if key not in paused_names}

    def gradient_at(scale: jax.Array) -> tuple[Params, Loss]:
        return objective_gradient(objective, plan.accumulate, scale)(active_params, state.variables, batch, context)

    gradients, loss, scale = retry_on_overflow(gradient_at, plan.scaler, before.loss_scale)
    finite = is_finite(gradients, loss)

    def apply(params: Params, mutable: Variables, optimizer_state: optax.OptState) -> tuple:
        all_gradients = gradients | {key: jnp.zeros_like(params[key]) for key in paused_names}
        updates, new_optimizer_state = objective.optimizer.update(all_gradients, optimizer_state, params)
        new_params = params | {key: params[key] + updates[key] for key in active_params}
        return new_params, dict(loss.mutable), _keep_moments_of(paused_names, new_optimizer_state, optimizer_state)

    def skip(*unchanged: Any) -> tuple:
        return unchanged

    # This is a branch, because selecting afterwards would pass over all weights and moments once more. Other networks
    # stay out of it, so that the compiler sees when two objectives share a forward pass.
    mutable = {collection: state.variables[collection] for collection in loss.mutable}
    params, mutable, optimizer_state = lax.cond(finite, apply, skip, params, mutable, before.optimizer)
    variables = state.variables | mutable | {"params": with_leaves(state.variables["params"], params)}
    skipped_in_a_row = jnp.where(finite, 0, before.skipped_in_a_row + 1)

    metrics = loss.metrics
    balance = None
    if before.balance:
        adapted_balance, metrics = plan.weightings[name].update(before.balance, metrics, state.step)
        balance = optax.tree.where(finite, adapted_balance, before.balance)

    next_scale = plan.scaler.adjust(scale, finite)
    after = ObjectiveState(optimizer_state, next_scale, before.updates + finite, skipped_in_a_row, balance)
    carry = state.carry
    if loss.carry is not None:
        carry = optax.tree.where(finite, loss.carry, optax.tree.zeros_like(loss.carry))
    state = state._replace(variables=variables, objectives=state.objectives | {name: after}, carry=carry)
    return state, {**metrics, "loss": as_metric(loss.value)}, scale


def _keep_moments_of(names: list[str], new_state: optax.OptState, old_state: optax.OptState) -> optax.OptState:
    """Returns the new optimiser state, with the old entries of the named parameters."""

    def choose(path: jax.tree_util.KeyPath, new: jax.Array, old: jax.Array) -> jax.Array:
        return old if getattr(path[-1], "key", None) in names else new

    return jax.tree.map_with_path(choose, new_state, old_state)
