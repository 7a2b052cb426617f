"""From the `optimizer` and `schedule` settings to an optax chain."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.config.loading import with_overrides
from jaxtrain.engine.optim import transforms
from jaxtrain.engine.optim.schedules import cycled_momentum, make_schedule
from jaxtrain.engine.task import LossFunction, Objective, Params, Sam, Terms
from jaxtrain.errors import require_choice
from jaxtrain.patterns import matches

_ASGD_DECAY = 1e-4


def _sgd(settings: ConfigDict, rate: optax.Schedule, decay: float, momentum: float) -> optax.GradientTransformation:
    damped = [transforms.dampen(settings.dampening)] if settings.dampening and settings.momentum else []
    return optax.chain(optax.add_decayed_weights(decay), *damped, optax.sgd(rate, momentum, settings.nesterov))


def _adam(settings: ConfigDict, rate: optax.Schedule, decay: float, momentum: float) -> optax.GradientTransformation:
    adam = optax.adam(rate, momentum, settings.betas[1], settings.epsilon)
    return optax.chain(optax.add_decayed_weights(decay), adam)


def _adamw(settings: ConfigDict, rate: optax.Schedule, decay: float, momentum: float) -> optax.GradientTransformation:
    return optax.adamw(rate, momentum, settings.betas[1], settings.epsilon, weight_decay=decay)


def _belief(settings: ConfigDict, rate: optax.Schedule, decay: float, momentum: float) -> optax.GradientTransformation:
    belief = optax.scale_by_belief(momentum, settings.betas[1], settings.epsilon, eps_root=settings.epsilon)
    if settings.name == "rectified_adabelief":
        belief = transforms.rectified(belief, momentum, settings.betas[1])
    return optax.chain(belief, optax.add_decayed_weights(decay), optax.scale_by_learning_rate(rate))


def _radam(settings: ConfigDict, rate: optax.Schedule, decay: float, momentum: float) -> optax.GradientTransformation:
    betas = momentum, settings.betas[1]
    radam = transforms.rectified(optax.scale_by_adam(*betas, settings.epsilon), *betas)
    return optax.chain(radam, optax.add_decayed_weights(decay), optax.scale_by_learning_rate(rate))


def _coupled(build: Callable[[ConfigDict, optax.Schedule, float], optax.GradientTransformation]) -> Callable:
    """With the decay added to the gradient."""
    return lambda settings, rate, decay, momentum: optax.chain(
        optax.add_decayed_weights(decay), build(settings, rate, momentum)
    )


def _asgd(rate: optax.Schedule) -> optax.GradientTransformation:
    """The iterates of PyTorch's, which leaves their average aside."""

    def slowed(updates: Any) -> Any:
        return rate(updates) / (1 + _ASGD_DECAY * rate(updates) * updates) ** 0.75

    return optax.chain(optax.add_decayed_weights(_ASGD_DECAY), optax.sgd(slowed))


# What has no setting of its own is at PyTorch's default.
_OPTIMIZERS: dict[str, Callable] = {
    "adamax": _coupled(
        lambda settings, rate, momentum: optax.adamax(rate, momentum, settings.betas[1], settings.epsilon)
    ),
    "adadelta": _coupled(lambda settings, rate, momentum: optax.adadelta(rate)),
    "adagrad": _coupled(lambda settings, rate, momentum: optax.adagrad(rate, initial_accumulator_value=0, eps=1e-20)),
    "rmsprop": _coupled(
        lambda settings, rate, momentum: optax.rmsprop(rate, 0.99, settings.epsilon, eps_in_sqrt=False)
    ),
    "asgd": _coupled(lambda settings, rate, momentum: _asgd(rate)),
    "sgd": _sgd,
    "adam": _adam,
    "adamw": _adamw,
    "radam": _radam,
    "adabelief": _belief,
    "rectified_adabelief": _belief,
}


def group_settings(settings: ConfigDict, name: str, parameter: Array) -> tuple[float, float]:
    """One parameter's rate scale and weight decay. Of the groups that match it, the last by name wins."""
    chosen = {"lr_scale": 1.0, "weight_decay": settings.weight_decay * (parameter.ndim > 1 or settings.decay_vectors)}
    for _, group in sorted(settings.groups.items()):
        if matches(name, group.match):
            chosen |= group.to_dict()
    return chosen["lr_scale"], chosen["weight_decay"]


def _of_one_group(config: ConfigDict, scale: float, decay: float) -> optax.GradientTransformation:
    settings = config.optimizer
    build = partial(_OPTIMIZERS[settings.name], settings, _rate(config, scale), decay)
    if momentum := cycled_momentum(config.schedule, config.steps):
        return optax.inject_hyperparams(lambda momentum: build(momentum))(momentum)
    return build(settings.momentum if settings.name == "sgd" else settings.betas[0])


def _grouped(config: ConfigDict) -> optax.GradientTransformation:
    """The optimiser with each parameter's own rate and decay."""

    def for_these(params: Params) -> optax.GradientTransformation:
        choices = {name: group_settings(config.optimizer, name, parameter) for name, parameter in params.items()}
        labels = {choice: f"group{number}" for number, choice in enumerate(sorted(set(choices.values())))}
        optimizers = {label: _of_one_group(config, *choice) for choice, label in labels.items()}
        return optax.partition(optimizers, {name: labels[choice] for name, choice in choices.items()})

    def update(gradients: Any, state: optax.OptState, params: Any = None) -> tuple[optax.Updates, optax.OptState]:
        return for_these(params).update(gradients, state, params)

    return optax.GradientTransformation(lambda params: for_these(params).init(params), update)


def _clip(settings: ConfigDict) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity()
    if not settings.clip_only:
        return clip
    return optax.masked(clip, lambda params: {name: matches(name, settings.clip_only) for name in params})


def _rate(config: ConfigDict, scale: float = 1.0) -> optax.Schedule:
    return make_schedule(config.schedule, config.optimizer.lr, config.steps, scale, config.steps_per_epoch or 1)


def make_optimizer(config: ConfigDict) -> optax.GradientTransformation:
    settings = config.optimizer
    require_choice("optimizer.name", settings.name, _OPTIMIZERS)
    optimizer = optax.chain(
        _clip(settings),
        *([transforms.remap_norm(load_function("optimizer.remap", settings.remap))] if settings.remap else []),
        _grouped(config),
        *([transforms.adjustable_rate()] if config.plateau.metric else []),
    )
    if settings.lookahead:
        return transforms.lookahead(optimizer, settings.lookahead, settings.lookahead_alpha, settings.lookahead_late)
    return optimizer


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
    """The objective that trains the matching parameters, except `optimizer.frozen`, as the config says.

    The schedule spans all of its updates, however many a step has.
    """
    settings, epoch = config.optimizer, (config.steps_per_epoch or 1) * repeats / every
    config = with_overrides(config, {"steps": repeats * math.ceil(config.steps / every), "steps_per_epoch": epoch})

    def clipped(gradients: Any) -> Any:
        return _clip(settings).update(gradients, _clip(settings).init(gradients))[0]

    return Objective(
        loss,
        make_optimizer(config),
        trains=lambda name: matches(name, trains) and not matches(name, settings.frozen),
        paused=paused or {},
        learning_rate=_rate(config),
        multiplier=settings.loss_multiplier * (config.accumulate if settings.summed else 1),
        penalty=settings.penalty,
        sam=Sam(settings.sam, clipped, settings.sam_running_statistics) if settings.sam else None,
        repeats=repeats,
        every=every,
        terms=terms or Terms(),
    )
