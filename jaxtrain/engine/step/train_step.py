"""The pure training step, written for one device."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxtrain.engine.optim.transforms import rate_factor
from jaxtrain.engine.step.gradients import as_metric, is_finite, objective_gradient, pooled
from jaxtrain.engine.step.overflow_retry import replayed
from jaxtrain.engine.step.precision import LossScale
from jaxtrain.engine.step.state import ObjectiveState, Plan, TrainState, random_keys, trained_parameters
from jaxtrain.engine.task import Batch, Context, Loss, Params
from jaxtrain.patterns import matches
from jaxtrain.trees import Variables, with_leaves

# A `clu.metrics.Average` is reported as its mean since the last report, a plain scalar as its latest value.
Metrics = dict[str, Any]
_Outcome = tuple[TrainState, Metrics, LossScale]  # With the scale that was used last.


def train_step(
    plan: Plan, state: TrainState, batch: Batch, phase: Hashable = None, axis: str | None = None
) -> tuple[TrainState, Metrics]:
    """Each objective's turn, in order, on this device's share of the batch. `axis` names the devices."""
    context = make_context(plan, state, batch, phase, axis)
    metrics: Metrics = {}
    moved = jnp.bool_(False)
    for name, objective in plan.objectives.items():
        before = state.objectives[name]
        state, reported, scale = _turn(plan, name, state, batch, context)
        after = state.objectives[name]
        moved |= after.updates > before.updates
        reported |= {"skipped": objective.attempts(state.step + 1) - after.updates, "loss_scale": scale.value}
        reported |= {} if scale.replays is None else {"replays": scale.replays}
        if objective.learning_rate:
            reported["lr"] = objective.learning_rate(before.updates) * rate_factor(before.optimizer)
        metrics |= {metric_prefix(plan.objectives, name) + key: value for key, value in reported.items()}
    ema = optax.tree.where(moved, plan.ema.update(state.variables, state.ema)[1], state.ema) if plan.ema else None
    return state._replace(step=state.step + 1, ema=ema), metrics


def metric_prefix(objectives: Iterable[str], name: str) -> str:
    """The last objective is the one that `train/loss` and the like are about."""
    return "" if name == list(objectives)[-1] else f"{name}/"


def _turn(plan: Plan, name: str, state: TrainState, batch: Batch, context: Context) -> _Outcome:
    """All of one objective's updates in this step: one, several or none."""
    objective = plan.objectives[name]

    def taken(state: TrainState) -> _Outcome:
        reports = []
        for repeat in range(objective.repeats):
            state, metrics, scale = _update(plan, name, state, batch, replace(context, repeat=repeat))
            reports.append(metrics)
        return state, pooled(reports), scale

    if objective.every == 1:
        return taken(state)
    nothing = optax.tree.zeros_like(jax.eval_shape(taken, state)[1])  # Means of no values.
    due = state.step % objective.every == 0
    return lax.cond(due, taken, lambda state: (state, nothing, state.objectives[name].loss_scale), state)


def _update(plan: Plan, name: str, state: TrainState, batch: Batch, context: Context) -> _Outcome:
    objective, own = plan.objectives[name], state.objectives[name]
    params = trained_parameters(objective, state.variables)
    # A list: a set's order differs between processes, and so would the program and its key in the cache.
    paused = [key for key in params if matches(key, objective.paused.get(context.phase, ()))]
    active = {key: value for key, value in params.items() if key not in paused}

    def gradient_at(scale: jax.Array) -> tuple[Params, Loss]:
        return objective_gradient(objective, plan.accumulate, scale)(active, state.variables, batch, context)

    gradients, loss, scale = replayed(gradient_at, plan.scaler, own.loss_scale)
    finite = is_finite(gradients, loss)

    def applied(params: Params, mutable: Variables, optimizer: optax.OptState) -> tuple[Params, Any, optax.OptState]:
        whole = gradients | {key: jnp.zeros_like(params[key]) for key in paused}
        changes, new = objective.optimizer.update(whole, optimizer, params)
        updated = params | {key: params[key] + changes[key] for key in active}
        return updated, dict(loss.mutable), _except_for(paused, new, optimizer)

    # A branch, because selecting afterwards would pass over all weights and moments once more. Other networks stay
    # out of it, so that the compiler sees when two objectives share a forward pass.
    mutable = {collection: state.variables[collection] for collection in loss.mutable}
    params, mutable, optimizer = lax.cond(finite, applied, lambda *old: old, params, mutable, own.optimizer)
    variables = state.variables | mutable | {"params": with_leaves(state.variables["params"], params)}
    streak = jnp.where(finite, 0, own.skipped_in_a_row + 1)
    balance, metrics = None, loss.metrics
    if own.balance:
        balance, metrics = plan.weightings[name].update(own.balance, metrics, state.step)
    balance = optax.tree.where(finite, balance, own.balance)
    after = ObjectiveState(optimizer, plan.scaler.adjust(scale, finite), own.updates + finite, streak, balance)
    carry = (
        state.carry if loss.carry is None else optax.tree.where(finite, loss.carry, optax.tree.zeros_like(loss.carry))
    )
    state = state._replace(variables=variables, objectives=state.objectives | {name: after}, carry=carry)
    return state, {**metrics, "loss": as_metric(loss.value)}, scale


def make_context(plan: Plan, state: TrainState, batch: Batch, phase: Hashable, axis: str | None) -> Context:
    """Each example's key follows from its number in the run, whichever device it is on."""
    size = len(jax.tree.leaves(batch)[0])
    device, devices = (lax.axis_index(axis), lax.axis_size(axis)) if axis else (0, 1)
    numbers = (state.step * devices + device) * size + jnp.arange(size)
    roots = random_keys(plan.seed)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(roots["examples"], numbers)
    ema = state.ema.average if plan.ema else None
    weights = {name: own.balance.values for name, own in state.objectives.items() if own.balance}
    shared_key = jax.random.fold_in(roots["steps"], state.step)
    carry = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, device * size, size), state.carry)
    return Context(state.step, keys, shared_key, ema, phase, axis, loss_weights=weights, carry=carry)


def _except_for(names: list[str], new: optax.OptState, old: optax.OptState) -> optax.OptState:
    """The new optimiser state, but the old moments of the named parameters."""
    return jax.tree.map_with_path(lambda path, a, b: b if getattr(path[-1], "key", None) in names else a, new, old)
