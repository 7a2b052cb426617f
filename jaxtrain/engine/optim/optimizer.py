"""Builds an `Objective` and its optax chain from the config's `optimizer` and `schedule` sections."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, Self, TypedDict

import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.config.defaults import base_config
from jaxtrain.config.settings import settings_from
from jaxtrain.engine.optim import transforms
from jaxtrain.engine.optim.algorithms import ALGORITHMS, Hyperparameters
from jaxtrain.engine.optim.any_algorithm import MakeRule, find_algorithm
from jaxtrain.engine.optim.schedules import ScheduleSettings, make_momentum_schedule, make_schedule
from jaxtrain.engine.sweep import swept
from jaxtrain.engine.task import Batch, Context, Loss, LossFunction, Objective, Params, Sam, ScheduleOf, Terms
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.patterns import matches
from jaxtrain.trees import Variables


class ParameterGroup(TypedDict):
    """An entry of `optimizer.groups`."""

    match: list[str]
    lr_scale: NotRequired[float]
    weight_decay: NotRequired[float]


@dataclass(frozen=True)
class OptimizerSettings:
    """The config's `optimizer` section, with the schedule and the length of one objective's training."""

    name: str
    lr: float
    weight_decay: float
    decay_vectors: bool
    clip: float
    clip_only: tuple[str, ...]
    remap: str
    betas: tuple[float, float]
    epsilon: float
    momentum: float
    dampening: float
    nesterov: bool
    frozen: tuple[str, ...]
    groups: Mapping[str, ParameterGroup]
    summed: bool
    loss_multiplier: float
    penalty: float
    sam: float
    sam_running_statistics: bool
    lookahead: int
    lookahead_alpha: float
    lookahead_late: bool
    schedule: ScheduleSettings
    total_updates: int
    updates_per_epoch: float
    reduce_on_plateau: bool

    @classmethod
    def from_config(cls, config: ConfigDict, repeats: int = 1, every: int = 1) -> Self:
        """Returns the settings of an objective that makes `repeats` updates once in `every` steps."""
        return settings_from(
            cls,
            config.optimizer,
            groups=config.optimizer.groups.to_dict(),
            schedule=settings_from(ScheduleSettings, config.schedule),
            total_updates=repeats * math.ceil(config.steps / every),
            updates_per_epoch=(config.steps_per_epoch or 1) * repeats / every,
            reduce_on_plateau=bool(config.plateau.metric),
        )


def make_objective(
    config: ConfigDict,
    loss: LossFunction,
    *,
    paused: Mapping[Hashable, Collection[str]] | None = None,
    trains: Collection[str] = ("*",),
    repeats: int = 1,
    every: int = 1,
    terms: Terms | None = None,
) -> Objective:
    """Pairs a loss with the optimiser, learning-rate schedule and gradient clipping that a config describes.

    The schedule spans all of the objective's updates, however many of them a step has. Inside the loss, Linen modules
    in `optimizer.frozen` apply no dropout and keep their BatchNorm statistics.

    Args:
      config: a config with the keys of `base_config`.
      loss: the function to minimise.
      paused: for each value of `Task.phase`, the parameters (globs) that are frozen during it.
      trains: the parameters (globs) to train. Those in `optimizer.frozen` are left out.
      repeats: the number of consecutive updates on each batch, as for a GAN's critic.
      every: the objective runs in the first step, and then once in this many steps.
      terms: the terms of the loss that the `weighting` settings may weight.

    Returns:
      An entry for `Task.objectives`.

    Example:
      >>> import jaxtrain
      >>> def loss(variables, batch, context):
      ...     return jaxtrain.Loss(((batch["x"] @ variables["params"]["head"]["kernel"] - batch["y"]) ** 2).mean())
      >>> objective = jaxtrain.make_objective(jaxtrain.base_config(), loss, trains=["head.*"])
      >>> objective.trains("head.kernel"), objective.trains("encoder.kernel")
      (True, False)
    """
    settings = OptimizerSettings.from_config(config, repeats, every)
    # The step always averages the micro-batches' gradients, so their sum is a multiple of its result.
    accumulation_factor = config.accumulate if settings.summed else 1
    optimizer = make_optimizer(settings)
    return Objective(
        _with_frozen_modules(loss, settings.frozen) if settings.frozen else loss,
        optimizer,
        trains=lambda name: matches(name, trains) and not matches(name, settings.frozen),
        paused=paused or {},
        learning_rate=ScheduleOf(optimizer, _learning_rate(settings)),
        multiplier=settings.loss_multiplier * accumulation_factor,
        penalty=settings.penalty,
        sam=_make_sam(settings) if settings.sam else None,
        repeats=repeats,
        every=every,
        terms=terms or Terms(),
    )


def _with_frozen_modules(loss: LossFunction, patterns: Collection[str]) -> LossFunction:
    def frozen_loss(variables: Variables, batch: Batch, context: Context) -> Loss:
        with evaluation_mode(patterns):
            return loss(variables, batch, context)

    return frozen_loss


def make_optimizer(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Chains gradient clipping, norm remapping, the update rule and the plateau's factor, inside Lookahead."""
    chain = [_clipping(settings)]
    if settings.remap:
        chain.append(transforms.remap_norm(load_function("optimizer.remap", settings.remap)))
    chain.append(_partition_into_groups(settings))
    if settings.reduce_on_plateau:
        chain.append(transforms.scale_by_rate_factor())
    optimizer = optax.chain(*chain)
    if settings.lookahead:
        return transforms.lookahead(optimizer, settings.lookahead, settings.lookahead_alpha, settings.lookahead_late)
    return optimizer


def lr_scale_and_decay(settings: OptimizerSettings, name: str, parameter: Array) -> tuple[float, float]:
    """Returns a parameter's learning-rate scale and weight decay. Of the groups that match, the last by name wins."""
    lr_scale = 1.0
    weight_decay = settings.weight_decay if parameter.ndim > 1 or settings.decay_vectors else 0.0
    for _, group in sorted(settings.groups.items()):
        if matches(name, group["match"]):
            lr_scale = group.get("lr_scale", lr_scale)
            weight_decay = group.get("weight_decay", weight_decay)
    return lr_scale, weight_decay


def _partition_into_groups(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Runs one copy of the update rule for each distinct pair of a learning-rate scale and a weight decay."""
    make_rule = find_algorithm(settings.name, _changed_arguments(settings))

    def partition(params: Params) -> optax.GradientTransformation:
        pairs = {name: lr_scale_and_decay(settings, name, parameter) for name, parameter in params.items()}
        labels = {pair: f"group{number}" for number, pair in enumerate(sorted(set(pairs.values())))}
        rules = {label: _update_rule(settings, make_rule, *pair) for pair, label in labels.items()}
        return optax.partition(rules, {name: labels[pair] for name, pair in pairs.items()})

    def init(params: Any) -> optax.OptState:
        return partition(params).init(params)

    def update(gradients: Any, state: optax.OptState, params: Any = None) -> tuple[optax.Updates, optax.OptState]:
        return partition(params).update(gradients, state, params)

    return optax.GradientTransformation(init, update)


def _changed_arguments(settings: OptimizerSettings) -> dict[str, Any]:
    """Returns the settings that are not at the engine's defaults, by optax's names. Each rule has its own defaults."""
    defaults = base_config().optimizer
    arguments = {}
    if list(settings.betas) != defaults.betas:
        arguments["b1"], arguments["b2"] = settings.betas
    for key, argument in (("epsilon", "eps"), ("momentum", "momentum"), ("nesterov", "nesterov")):
        if getattr(settings, key) != defaults[key]:
            arguments[argument] = getattr(settings, key)
    return arguments


def _update_rule(
    settings: OptimizerSettings, make_rule: MakeRule, lr_scale: float, weight_decay: float
) -> optax.GradientTransformation:
    learning_rate = _learning_rate(settings, lr_scale)
    dampening = settings.dampening if settings.momentum else 0.0  # PyTorch ignores dampening without momentum.

    # `inject_hyperparams` stores the value under this argument's name, so checkpoints depend on that name.
    def with_momentum(momentum: float) -> optax.GradientTransformation:
        # An optimiser from outside may branch on its weight decay, so only jaxtrain's own get a traced one.
        decay = swept(weight_decay) if weight_decay and settings.name in ALGORITHMS else weight_decay
        hyperparameters = Hyperparameters(
            learning_rate, decay, momentum, settings.betas[1], settings.epsilon, settings.nesterov, dampening
        )
        return make_rule(hyperparameters)

    if momentum_schedule := make_momentum_schedule(settings.schedule, settings.total_updates):
        return optax.inject_hyperparams(with_momentum)(momentum_schedule)
    return with_momentum(settings.momentum if settings.name == "sgd" else settings.betas[0])


def _learning_rate(settings: OptimizerSettings, lr_scale: float = 1.0) -> optax.Schedule:
    return make_schedule(settings.schedule, settings.lr, settings.total_updates, lr_scale, settings.updates_per_epoch)


def _clipping(settings: OptimizerSettings) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity()
    if not settings.clip_only:
        return clip
    return optax.masked(clip, lambda params: {name: matches(name, settings.clip_only) for name in params})


def _make_sam(settings: OptimizerSettings) -> Sam:
    clipping = _clipping(settings)

    def clip(gradients: Any) -> Any:
        clipped, _ = clipping.update(gradients, clipping.init(gradients))
        return clipped

    return Sam(settings.sam, clip, settings.sam_running_statistics)
