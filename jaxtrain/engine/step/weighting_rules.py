"""The rules that adapt the weights of a loss's terms. Arrays are (G,), for the G groups of terms."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

OPTIMIZERS = {"adam": optax.adam, "sgd": optax.sgd}
_SMALLEST_WEIGHT = 1e-3


@dataclass(frozen=True)
class ThresholdSettings:
    """Each is one value for all groups, or one for each group."""

    limit: tuple[float, ...]
    initial: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    begin: tuple[int, ...]
    end: tuple[int, ...]


@dataclass(frozen=True)
class WeightingSettings:
    """The config's `weighting` section."""

    optimizer: str
    lr: float
    temperature: float
    positive: bool
    shared: str
    alpha: float
    limit: float
    threshold: ThresholdSettings


class Balance(NamedTuple):
    """The state of every rule. Checkpoints store these field names."""

    values: Array  # The weights or, under `Uncertainty`, the logarithms of the standard deviations.
    optimizer: optax.OptState
    reference: Array  # The losses that progress is measured against: the last epoch's, or GradNorm's first.
    total: Array  # The sum of the losses over this epoch's updates.
    updates: Array  # The number of updates in this epoch.
    epoch: Array  # The number of finished epochs.


class Observation(NamedTuple):
    """What one update showed."""

    losses: Array  # (stages, G), unweighted. The first stage is the main one.
    stage_factors: Array  # (stages,)
    gradient_norms: Array | None  # Of each group's loss at the shared parameter, for a rule that needs them.
    ends_epoch: Array


@dataclass(frozen=True)
class Uniform:
    """Weighs every group by 1. The other rules override the methods that they need."""

    settings: WeightingSettings
    needs_gradient_norms: ClassVar[bool] = False

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return OPTIMIZERS[self.settings.optimizer](self.settings.lr)

    def initial_values(self, groups: int) -> Array:
        return jnp.ones(groups)

    def weights(self, values: Array, epoch: Array) -> Array:
        return values

    def weighted_sum(self, values: Array, epoch: Array, losses: Array) -> Array:
        """Returns each stage's total (stages,), from the losses (stages, G)."""
        return (losses * self.weights(values, epoch)).sum(-1)

    def after_update(self, balance: Balance, seen: Observation) -> Balance:
        return balance

    def after_epoch(self, balance: Balance) -> Balance:
        return balance

    def _descend(self, balance: Balance, gradient: Array) -> Balance:
        change, optimizer_state = self.optimizer.update(gradient, balance.optimizer)
        return balance._replace(values=balance.values + change, optimizer=optimizer_state)


class DynamicWeightAverage(Uniform):
    """DWA (Liu et al., 2019): w = G * softmax(this epoch's mean loss / the last epoch's / temperature)."""

    def after_epoch(self, balance: Balance) -> Balance:
        means = balance.total / balance.updates
        weights = len(means) * jax.nn.softmax(_loss_ratios(means, balance.reference) / self.settings.temperature)
        return balance._replace(values=weights, reference=means)


class Uncertainty(Uniform):
    """Kendall et al. (2018): the sum of loss / (2 s^2) + log s, or + log(1 + s^2) if `positive`, with s learned."""

    def initial_values(self, groups: int) -> Array:
        return jnp.zeros(groups)

    def weights(self, values: Array, epoch: Array) -> Array:
        return jnp.exp(-2 * values) / 2

    def weighted_sum(self, values: Array, epoch: Array, losses: Array) -> Array:
        regulariser = jax.nn.softplus(2 * values) if self.settings.positive else values
        return super().weighted_sum(values, epoch, losses) + regulariser.sum()

    def after_update(self, balance: Balance, seen: Observation) -> Balance:
        def total(values: Array) -> Array:
            return self.weighted_sum(values, balance.epoch, seen.losses) @ seen.stage_factors

        return self._descend(balance, jax.grad(total)(balance.values))


def gradnorm_gradient(weights: Array, norms: Array, loss_ratios: Array, alpha: float) -> Array:
    """Returns the gradient of sum |weight * norm - target| by the weights, with the targets held constant."""
    weighted_norms = weights * norms
    targets = weighted_norms.mean() * (loss_ratios / loss_ratios.mean()) ** alpha
    return jnp.sign(weighted_norms - targets) * norms


class GradNorm(Uniform):
    """Chen et al. (2018): moves each weighted gradient norm towards mean norm * (relative loss ratio)^alpha."""

    needs_gradient_norms = True

    def after_update(self, balance: Balance, seen: Observation) -> Balance:
        assert seen.gradient_norms is not None
        initial_losses = jnp.where(balance.epoch == 0, seen.losses[0], balance.reference)
        ratios = _loss_ratios(seen.losses[0], initial_losses)
        gradient = gradnorm_gradient(balance.values, seen.gradient_norms, ratios, self.settings.alpha)
        balance = self._descend(balance, jnp.where(abs(gradient).sum() <= self.settings.limit, gradient, 0))
        values = jnp.maximum(balance.values, _SMALLEST_WEIGHT)
        return balance._replace(values=values / values.mean(), reference=initial_losses)

    def after_epoch(self, balance: Balance) -> Balance:
        return balance._replace(optimizer=self.optimizer.init(balance.values))


class Threshold(Uniform):
    """The rule of coupe.DVSG: a weight grows by a tenth while its loss is above a limit, and shrinks while below."""

    def initial_values(self, groups: int) -> Array:
        return jnp.zeros(groups) + _floats(self.settings.threshold.initial)

    def weights(self, values: Array, epoch: Array) -> Array:
        rule = self.settings.threshold
        return values * (_floats(rule.begin) <= epoch) * (epoch < _floats(rule.end))

    def after_update(self, balance: Balance, seen: Observation) -> Balance:
        rule, weights, losses = self.settings.threshold, balance.values, seen.losses[0]
        raised = jnp.minimum(1.1 * weights, _floats(rule.high))
        lowered = jnp.maximum(0.9 * weights, _floats(rule.low))
        moved = jnp.select([losses > _floats(rule.limit), losses < _floats(rule.limit)], [raised, lowered], weights)
        return balance._replace(values=jnp.where(seen.ends_epoch, weights, moved))


RULES = {
    "uniform": Uniform,
    "dwa": DynamicWeightAverage,
    "uncertainty": Uncertainty,
    "gradnorm": GradNorm,
    "threshold": Threshold,
}


def _floats(values: tuple[float, ...]) -> Array:
    return jnp.array(values, jnp.float32)


def _loss_ratios(losses: Array, earlier: Array) -> Array:
    return jnp.where(earlier > 0, losses / earlier, 1)
