"""Weights for the terms of any loss, which adapt during training.

DWA is by Liu et al. (2019), weighting by uncertainty by Kendall et al. (2018), and GradNorm by Chen et al. (2018).
The `threshold` rule is that of coupe.DVSG.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.step.gradients import as_metric
from jaxtrain.engine.task import Batch, Context, Loss, Objective, Variables
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.trees import named_leaves, with_leaves

STRATEGIES = ("none", "uniform", "dwa", "uncertainty", "gradnorm", "threshold")
_OPTIMIZERS = {"adam": optax.adam, "sgd": optax.sgd}
_LEAST_WEIGHT = 1e-3
# Metrics that carry arrays to `update`, so that they are merged over devices and micro-batches like any other.
_LOSSES, _GRADIENTS = "weighting/losses", "weighting/gradients"


class Balance(NamedTuple):
    """Its arrays are (G,), for the G groups of terms."""

    values: Array  # The weights or, under `uncertainty`, the logarithms of the deviations.
    optimizer: optax.OptState
    reference: Array  # The losses that progress is measured against: the last epoch's, or GradNorm's first.
    total: Array  # Of this epoch's losses, as is the next.
    updates: Array
    epoch: Array  # Finished ones.


@dataclass(frozen=True)
class Weighting:
    """Of one objective's terms."""

    name: str
    objective: Objective
    groups: list[list[str]]
    settings: ConfigDict
    steps_per_epoch: float

    def init(self) -> Balance:
        zeros = jnp.zeros(len(self.groups))
        start = self._each("initial") if self.settings.name == "threshold" else self.settings.name != "uncertainty"
        values = zeros + start
        return Balance(values, self._optimizer.init(values), zeros, zeros, *jnp.zeros(2, jnp.int32))

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Stands in for the objective's own."""

        def by_group(shared: dict[str, Array]) -> tuple[Any, Any]:
            loss = self.objective.loss(variables | {"params": with_leaves(variables["params"], shared)}, batch, context)
            losses = jnp.array([self._sums(loss.metrics, suffix) for suffix in self.objective.terms.stages])
            return losses[0], (losses, loss)

        gradnorm = self.settings.name == "gradnorm"
        _, pull, (losses, loss) = jax.vjp(by_group, self._shared(variables) if gradnorm else {}, has_aux=True)
        carried = {_LOSSES: losses}
        if gradnorm:
            pulled = lax.map(lax.stop_gradient(pull), context.loss_scale * jnp.eye(len(self.groups)))
            carried[_GRADIENTS] = lax.collapse(jax.tree.leaves(pulled)[0], 1) / context.loss_scale
        totals = self.totals(self._gated(context.loss_weights[self.name], context.step), losses)
        metrics = {**loss.metrics, **{name: Average(x, jnp.int32(1)) for name, x in carried.items()}}
        if len(stages := self.objective.terms.stages) > 1:
            metrics |= {f"total{suffix}": total for suffix, total in zip(stages, totals, strict=True)}
        return loss._replace(value=totals @ self._stage_factors, metrics=metrics)

    def totals(self, values: Array, losses: Array) -> Array:
        """(stages, G) -> (stages,)."""
        total = (losses * self._weights(values)).sum(-1)
        if self.settings.name != "uncertainty":
            return total
        return total + (jax.nn.softplus(2 * values) if self.settings.positive else values).sum()

    def update(self, balance: Balance, metrics: Mapping[str, Any], step: Array) -> tuple[Balance, dict[str, Any]]:
        """From the metrics of a whole batch. Also gives them as they are to be reported, with the weights used."""
        weights = zip(self.groups, self._weights(self._gated(balance.values, step)), strict=True)
        reported = {name: x for name, x in metrics.items() if name not in (_LOSSES, _GRADIENTS)}
        reported |= {f"weight/{'+'.join(group)}": as_metric(weight) for group, weight in weights}
        losses = metrics[_LOSSES].compute()
        if self.settings.name == "uncertainty":
            gradient = jax.grad(lambda x: self.totals(x, losses) @ self._stage_factors)(balance.values)
            balance = self._stepped(balance, gradient)
        elif self.settings.name == "gradnorm":
            balance = self._equalised(balance, losses[0], jnp.linalg.norm(metrics[_GRADIENTS].compute(), axis=1))
        elif self.settings.name == "threshold":
            nudged = self._nudged(balance.values, losses[0])
            balance = balance._replace(
                values=optax.tree.where(self._epoch(step + 1) > self._epoch(step), balance.values, nudged)
            )
        balance = balance._replace(total=balance.total + losses[0], updates=balance.updates + 1)
        return optax.tree.where(self._epoch(step + 1) > balance.epoch, self._after_epoch(balance), balance), reported

    def _epoch(self, steps: Array) -> Array:
        """How many are finished."""
        return jnp.floor(steps / self.steps_per_epoch + 1e-6)

    def _each(self, setting: str) -> Array:
        return jnp.array(self.settings.threshold[setting], jnp.float32)

    def _nudged(self, weights: Array, losses: Array) -> Array:
        raised, lowered = jnp.minimum(1.1 * weights, self._each("high")), jnp.maximum(0.9 * weights, self._each("low"))
        return jnp.select([losses > self._each("limit"), losses < self._each("limit")], [raised, lowered], weights)

    def _gated(self, values: Array, step: Array) -> Array:
        if self.settings.name != "threshold":
            return values
        return values * (self._each("begin") <= self._epoch(step)) * (self._epoch(step) < self._each("end"))

    def _equalised(self, balance: Balance, losses: Array, norms: Array) -> Balance:
        initial = jnp.where(balance.epoch == 0, losses, balance.reference)
        gradient = gradnorm_gradient(balance.values, norms, _ratios(losses, initial), self.settings.alpha)
        balance = self._stepped(balance, jnp.where(abs(gradient).sum() <= self.settings.limit, gradient, 0))
        values = jnp.maximum(balance.values, _LEAST_WEIGHT)
        return balance._replace(values=values / values.mean(), reference=initial)

    def _after_epoch(self, balance: Balance) -> Balance:
        fresh, means = self.init(), balance.total / balance.updates
        if self.settings.name == "dwa":
            weights = len(means) * jax.nn.softmax(_ratios(means, balance.reference) / self.settings.temperature)
            balance = balance._replace(values=weights, reference=means)
        elif self.settings.name == "gradnorm":
            balance = balance._replace(optimizer=fresh.optimizer)
        return balance._replace(total=fresh.total, updates=fresh.updates, epoch=balance.epoch + 1)

    def _stepped(self, balance: Balance, gradient: Array) -> Balance:
        change, optimizer = self._optimizer.update(gradient, balance.optimizer)
        return balance._replace(values=balance.values + change, optimizer=optimizer)

    def _weights(self, values: Array) -> Array:
        return jnp.exp(-2 * values) / 2 if self.settings.name == "uncertainty" else values

    def _sums(self, metrics: Mapping[str, Any], suffix: str) -> list[Any]:
        for name in (name for group in self.groups for name in group):
            require_choice("term in weighting.groups", name + suffix, metrics)
        return [sum(as_metric(metrics[name + suffix]).compute() for name in group) for group in self.groups]  # type: ignore[union-attr]

    def _shared(self, variables: Variables) -> dict[str, Array]:
        name, params = self.settings.shared or self.objective.terms.shared, named_leaves(variables["params"])
        require_choice("weighting.shared", name, params)
        return {name: params[name]}

    @property
    def _stage_factors(self) -> Array:
        return jnp.array(list(self.objective.terms.stages.values()))

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return _OPTIMIZERS[self.settings.optimizer](self.settings.lr)


def _ratios(losses: Array, earlier: Array) -> Array:
    return jnp.where(earlier > 0, losses / earlier, 1)


def gradnorm_gradient(weights: Array, norms: Array, ratios: Array, alpha: float) -> Array:
    """Of the distance between the weighted gradients' norms and their targets, which are larger for slower terms."""
    weighted = weights * norms
    return jnp.sign(weighted - weighted.mean() * (ratios / ratios.mean()) ** alpha) * norms


def make_weightings(config: ConfigDict, objectives: Mapping[str, Objective]) -> dict[str, Weighting]:
    """By objective. Terms are named as in the reports: the last objective's alone, and others' after `OBJECTIVE/`."""
    settings, last = config.weighting, list(objectives)[-1]
    require_choice("weighting.name", settings.name, STRATEGIES)
    require_choice("weighting.optimizer", settings.optimizer, _OPTIMIZERS)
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
    epoch = config.steps_per_epoch or 1
    return {name: Weighting(name, objectives[name], own, settings, epoch) for name, own in groups.items() if own}
