"""Adaptive weights for the terms of any objective's loss. `weighting_rules.py` has the rules themselves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.step.gradients import as_metric
from jaxtrain.engine.step.weighting_rules import OPTIMIZERS, RULES, Balance, Observation, Uniform, WeightingSettings
from jaxtrain.engine.task import Batch, Context, Loss, Objective
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.trees import Variables, named_leaves, with_leaves

# Metrics that carry arrays to `update`, so that they are merged over devices and micro-batches like any other.
_LOSSES, _GRADIENTS = "weighting/losses", "weighting/gradients"


@dataclass(frozen=True)
class Weighting:
    """Applies a rule to the groups of one objective's terms."""

    name: str  # The objective's.
    objective: Objective
    groups: list[list[str]]
    rule: Uniform
    steps_per_epoch: float

    def init(self) -> Balance:
        values, zeros = self.rule.initial_values(len(self.groups)), jnp.zeros(len(self.groups))
        return Balance(values, self.rule.optimizer.init(values), zeros, zeros, *jnp.zeros(2, jnp.int32))

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Computes the objective's loss with its terms weighted by the rule."""
        stages = self.objective.terms.stages

        def group_losses(shared: dict[str, Array]) -> tuple[Any, Any]:
            loss = self.objective.loss(variables | {"params": with_leaves(variables["params"], shared)}, batch, context)
            losses = jnp.array([self._group_sums(loss.metrics, suffix) for suffix in stages])
            return losses[0], (losses, loss)

        shared = self._shared_parameter(variables) if self.rule.needs_gradient_norms else {}
        _, pull_back, (losses, loss) = jax.vjp(group_losses, shared, has_aux=True)
        carried = {_LOSSES: losses}
        if self.rule.needs_gradient_norms:
            gradients = lax.map(lax.stop_gradient(pull_back), context.loss_scale * jnp.eye(len(self.groups)))
            carried[_GRADIENTS] = lax.collapse(jax.tree.leaves(gradients)[0], 1) / context.loss_scale
        totals = self.rule.weighted_sum(context.loss_weights[self.name], self._epoch(context.step), losses)
        metrics = {**loss.metrics, **{name: Average(array, jnp.int32(1)) for name, array in carried.items()}}
        if len(stages) > 1:
            metrics |= {f"total{suffix}": total for suffix, total in zip(stages, totals, strict=True)}
        return loss._replace(value=totals @ self._stage_factors, metrics=metrics)

    def update(self, balance: Balance, metrics: Mapping[str, Any], step: Array) -> tuple[Balance, dict[str, Any]]:
        """Adapts the weights to a whole batch's metrics. Also returns the metrics to report, with the weights used."""
        weights = zip(self.groups, self.rule.weights(balance.values, self._epoch(step)), strict=True)
        reported = {name: value for name, value in metrics.items() if name not in (_LOSSES, _GRADIENTS)}
        reported |= {f"weight/{'+'.join(group)}": as_metric(weight) for group, weight in weights}

        losses = metrics[_LOSSES].compute()
        norms = jnp.linalg.norm(metrics[_GRADIENTS].compute(), axis=1) if _GRADIENTS in metrics else None
        ends_epoch = self._epoch(step + 1) > self._epoch(step)
        balance = self.rule.after_update(balance, Observation(losses, self._stage_factors, norms, ends_epoch))
        balance = balance._replace(total=balance.total + losses[0], updates=balance.updates + 1)

        in_next_epoch = self.rule.after_epoch(balance)._replace(
            total=jnp.zeros_like(balance.total), updates=jnp.int32(0), epoch=balance.epoch + 1
        )
        return optax.tree.where(self._epoch(step + 1) > balance.epoch, in_next_epoch, balance), reported

    def _epoch(self, steps: Array) -> Array:
        """Returns the number of finished epochs after so many steps."""
        return jnp.floor(steps / self.steps_per_epoch + 1e-6)

    def _group_sums(self, metrics: Mapping[str, Any], suffix: str) -> list[Any]:
        for name in (name for group in self.groups for name in group):
            require_choice("term in weighting.groups", name + suffix, metrics)
        return [sum(as_metric(metrics[name + suffix]).compute() for name in group) for group in self.groups]  # type: ignore[union-attr]

    def _shared_parameter(self, variables: Variables) -> dict[str, Array]:
        name, params = self.rule.settings.shared or self.objective.terms.shared, named_leaves(variables["params"])
        require_choice("weighting.shared", name, params)
        return {name: params[name]}

    @property
    def _stage_factors(self) -> Array:
        return jnp.array(list(self.objective.terms.stages.values()))


def make_weightings(config: ConfigDict, objectives: Mapping[str, Objective]) -> dict[str, Weighting]:
    """By objective. Terms are named as in the reports: the last objective's alone, and others' after `OBJECTIVE/`."""
    settings, last = config.weighting, list(objectives)[-1]
    require_choice("weighting.name", settings.name, ["none", *RULES])
    require_choice("weighting.optimizer", settings.optimizer, OPTIMIZERS)
    if settings.name == "none":
        return {}
    groups: dict[str, list[list[str]]] = {name: [] for name in objectives}
    for text in settings.groups:
        owner = next((name for name in objectives if text.startswith(f"{name}/")), last)
        groups[owner].append([term.strip().removeprefix(f"{owner}/") for term in text.split("+")])
    for name, own in groups.items():
        named = [term for group in own for term in group]
        if twice := [term for term in named if named.count(term) > 1]:
            raise UsageError(f"weighting.groups names {twice[0]} twice.")
        own += [[term] for term in objectives[name].terms.names if term not in named]
        for key, values in settings.threshold.items():
            if own and len(values) not in (1, len(own)):
                names = ", ".join(map("+".join, own))
                raise UsageError(f"weighting.threshold.{key}={values} needs one value, or one each for: {names}.")
    if not any(groups.values()):
        raise UsageError(
            f"weighting.name={settings.name} needs weighting.groups in this recipe: the terms of its loss, by their "
            "names in metrics.jsonl without train/."
        )
    rule = RULES[settings.name](settings_from(WeightingSettings, settings))
    epoch = config.steps_per_epoch or 1
    return {name: Weighting(name, objectives[name], own, rule, epoch) for name, own in groups.items() if own}
