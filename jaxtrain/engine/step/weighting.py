"""Adaptive weights for the terms of any objective's loss. `weighting_rules.py` has the rules themselves."""

from collections.abc import Mapping, Sequence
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

# `loss` passes these arrays to `update` as metrics, so that they are averaged over devices and micro-batches.
_LOSSES = "weighting/losses"
_GRADIENTS = "weighting/gradients"


@dataclass(frozen=True)
class Weighting:
    """Applies a rule to the groups of one objective's terms."""

    name: str  # The objective's name.
    objective: Objective
    groups: list[list[str]]
    rule: Uniform
    steps_per_epoch: float

    def init(self) -> Balance:
        values = self.rule.initial_values(len(self.groups))
        zeros = jnp.zeros(len(self.groups))
        return Balance(
            values, self.rule.optimizer.init(values), zeros, total=zeros, updates=jnp.int32(0), epoch=jnp.int32(0)
        )

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Computes the objective's loss with its terms weighted by the rule."""
        stages = self.objective.terms.stages

        def group_losses(shared: dict[str, Array]) -> tuple[Any, Any]:
            """Returns the main stage's losses (G,) to differentiate, and all stages' (stages, G) with the `Loss`."""
            params = with_leaves(variables["params"], shared)
            loss = self.objective.loss(variables | {"params": params}, batch, context)
            losses = jnp.array([self._group_sums(loss.metrics, suffix) for suffix in stages])
            return losses[0], (losses, loss)

        shared = self._shared_parameter(variables) if self.rule.needs_gradient_norms else {}
        _, pull_back, (losses, loss) = jax.vjp(group_losses, shared, has_aux=True)
        for_update = {_LOSSES: losses}
        if self.rule.needs_gradient_norms:
            # Each row of the identity picks one group. It is scaled, so that the backward pass survives fp16.
            gradients = lax.map(lax.stop_gradient(pull_back), context.loss_scale * jnp.eye(len(self.groups)))
            for_update[_GRADIENTS] = lax.collapse(jax.tree.leaves(gradients)[0], 1) / context.loss_scale
        totals = self.rule.weighted_sum(context.loss_weights[self.name], self._epoch(context.step), losses)
        metrics = {**loss.metrics, **{name: Average(array, jnp.int32(1)) for name, array in for_update.items()}}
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
        """Returns the sum of each group's terms in the stage with this suffix."""

        def term(name: str) -> Array:
            require_choice("term in weighting.groups", name, metrics)
            return as_metric(metrics[name]).compute()  # type: ignore[union-attr]

        return [sum(term(name + suffix) for name in group) for group in self.groups]

    def _shared_parameter(self, variables: Variables) -> dict[str, Array]:
        name = self.rule.settings.shared or self.objective.terms.shared
        params = named_leaves(variables["params"])
        require_choice("weighting.shared", name, params)
        return {name: params[name]}

    @property
    def _stage_factors(self) -> Array:
        return jnp.array(list(self.objective.terms.stages.values()))


def make_weightings(config: ConfigDict, objectives: Mapping[str, Objective]) -> dict[str, Weighting]:
    """Returns a `Weighting` for each objective that has terms to weight. `weighting.name=none` gives none at all."""
    section = config.weighting
    require_choice("weighting.name", section.name, ["none", *RULES])
    require_choice("weighting.optimizer", section.optimizer, OPTIMIZERS)
    if section.name == "none":
        return {}

    rule = RULES[section.name](settings_from(WeightingSettings, section))
    weightings = {}
    for name, listed_groups in _parse_groups(section.groups, list(objectives)).items():
        if groups := _add_remaining_terms(listed_groups, objectives[name].terms.names):
            _check_threshold_lengths(section.threshold, groups)
            weightings[name] = Weighting(name, objectives[name], groups, rule, config.steps_per_epoch or 1)
    if not weightings:
        raise UsageError(
            f"weighting.name={section.name} needs weighting.groups in this recipe: the terms of its loss, by their "
            "names in metrics.jsonl without train/."
        )
    return weightings


def _parse_groups(texts: Sequence[str], objective_names: Sequence[str]) -> dict[str, list[list[str]]]:
    """Sorts `weighting.groups` by objective. As in the logs, only the last objective's terms have no `NAME/` prefix."""
    groups: dict[str, list[list[str]]] = {name: [] for name in objective_names}
    for text in texts:
        owner = next((name for name in objective_names if text.startswith(f"{name}/")), objective_names[-1])
        groups[owner].append([term.strip().removeprefix(f"{owner}/") for term in text.split("+")])
    return groups


def _add_remaining_terms(groups: list[list[str]], declared_terms: Sequence[str]) -> list[list[str]]:
    """Returns the groups, followed by a group of its own for each declared term that is in none of them."""
    listed_terms = [term for group in groups for term in group]
    if repeated := [term for term in listed_terms if listed_terms.count(term) > 1]:
        raise UsageError(f"weighting.groups names {repeated[0]} twice.")
    return groups + [[term] for term in declared_terms if term not in listed_terms]


def _check_threshold_lengths(threshold: ConfigDict, groups: list[list[str]]) -> None:
    for key, values in threshold.items():
        if len(values) not in (1, len(groups)):
            names = ", ".join("+".join(group) for group in groups)
            raise UsageError(f"weighting.threshold.{key}={values} needs one value, or one each for: {names}.")
