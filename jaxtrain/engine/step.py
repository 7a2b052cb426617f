"""The pure training step, written for one device."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxtrain.engine.gradients import as_metric, is_finite, objective_gradient
from jaxtrain.engine.replay import replayed
from jaxtrain.engine.state import ObjectiveState, Plan, TrainState, random_keys, trained_parameters
from jaxtrain.engine.task import Batch, Context, Loss, Params, Variables
from jaxtrain.engine.transforms import rate_factor
from jaxtrain.trees import matches, select, with_leaves

# A `clu.metrics.Average` is reported as its mean since the last report, a plain scalar as its latest value.
Metrics = dict[str, Any]


def train_step(
    plan: Plan, state: TrainState, batch: Batch, phase: Hashable = None, axis: str | None = None
) -> tuple[TrainState, Metrics]:
    """One attempt at an update of each objective, on this device's share of the batch. `axis` names the devices."""
    context = make_context(plan, state, batch, phase, axis)
    metrics: Metrics = {}
    moved = jnp.bool_(False)
    for name in plan.objectives:
        state, reported, applied = _update(plan, name, state, batch, context)
        prefix = f"{name}/" if len(plan.objectives) > 1 else ""
        metrics |= {prefix + key: value for key, value in reported.items()}
        moved |= applied
    ema = select(moved, plan.ema.update(state.variables, state.ema)[1], state.ema) if plan.ema else None
    return state._replace(step=state.step + 1, ema=ema), metrics


def _update(
    plan: Plan, name: str, state: TrainState, batch: Batch, context: Context
) -> tuple[TrainState, Metrics, jax.Array]:
    objective, own = plan.objectives[name], state.objectives[name]
    params = trained_parameters(objective, state.variables)
    # A list: a set's order differs between processes, and so would the program and its key in the cache.
    paused = [key for key in params if matches(key, objective.paused.get(context.phase, ()))]
    active = {key: value for key, value in params.items() if key not in paused}

    def gradient_at(scale: jax.Array) -> tuple[Params, Loss]:
        return objective_gradient(objective, plan.accumulate, scale)(active, state.variables, batch, context)

    gradients, loss, scale = replayed(gradient_at, plan.scaler, own.loss_scale)
    finite = is_finite(gradients, loss)

    def applied(variables: Variables, optimizer: optax.OptState) -> tuple[Variables, optax.OptState]:
        params = trained_parameters(objective, variables)
        whole = gradients | {key: jnp.zeros_like(params[key]) for key in paused}
        changes, new = objective.optimizer.update(whole, optimizer, params)
        updated = with_leaves(variables["params"], {key: params[key] + changes[key] for key in active})
        return {**variables, **loss.mutable, "params": updated}, _except_for(paused, new, optimizer)

    # A branch, because selecting afterwards would pass over all weights and moments once more.
    variables, optimizer = lax.cond(finite, applied, lambda *old: old, state.variables, own.optimizer)
    streak = jnp.where(finite, 0, own.skipped_in_a_row + 1)
    after = ObjectiveState(optimizer, plan.scaler.adjust(scale, finite), own.updates + finite, streak)

    metrics = {**loss.metrics, "loss": as_metric(loss.value), "skipped": state.step + 1 - after.updates}
    metrics |= {"loss_scale": scale.value} | ({} if scale.replays is None else {"replays": scale.replays})
    if objective.learning_rate:
        metrics["lr"] = objective.learning_rate(own.updates) * rate_factor(own.optimizer)
    return state._replace(variables=variables, objectives=state.objectives | {name: after}), metrics, finite


def make_context(plan: Plan, state: TrainState, batch: Batch, phase: Hashable, axis: str | None) -> Context:
    """Each example's key follows from its number in the run, whichever device it is on."""
    size = len(jax.tree.leaves(batch)[0])
    device, devices = (lax.axis_index(axis), lax.axis_size(axis)) if axis else (0, 1)
    numbers = (state.step * devices + device) * size + jnp.arange(size)
    roots = random_keys(plan.seed)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(roots["examples"], numbers)
    ema = state.ema.average if plan.ema else None
    return Context(state.step, keys, jax.random.fold_in(roots["steps"], state.step), ema, phase, axis)


def _except_for(names: list[str], new: optax.OptState, old: optax.OptState) -> optax.OptState:
    """The new optimiser state, but the old moments of the named parameters."""
    return jax.tree.map_with_path(lambda path, a, b: b if getattr(path[-1], "key", None) in names else a, new, old)
