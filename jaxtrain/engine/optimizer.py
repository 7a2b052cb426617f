"""From the `optimizer` and `schedule` settings to an optax chain."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.schedules import make_schedule
from jaxtrain.engine.task import LossFunction, Objective
from jaxtrain.errors import require_choice
from jaxtrain.trees import matches


def _adamw(settings: ConfigDict, rate: optax.Schedule, decay: float) -> optax.GradientTransformation:
    return optax.adamw(rate, *settings.betas, eps=settings.epsilon, weight_decay=decay)


def _sgd(settings: ConfigDict, rate: optax.Schedule, decay: float) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, settings.momentum, settings.nesterov))


_OPTIMIZERS = {"adamw": _adamw, "sgd": _sgd}


def group_settings(settings: ConfigDict, name: str, parameter: Array) -> tuple[float, float]:
    """One parameter's rate scale and weight decay. Of the groups that match it, the last by name wins."""
    chosen = {"lr_scale": 1.0, "weight_decay": settings.weight_decay * (parameter.ndim > 1 or settings.decay_vectors)}
    for _, group in sorted(settings.groups.items()):
        if matches(name, group.match):
            chosen |= group.to_dict()
    return chosen["lr_scale"], chosen["weight_decay"]


def make_optimizer(config: ConfigDict) -> optax.GradientTransformation:
    """Clipping by the global norm, then the optimiser with each parameter's own rate and decay."""
    settings = config.optimizer
    require_choice("optimizer.name", settings.name, _OPTIMIZERS)

    def grouped(params: dict[str, Array]) -> optax.GradientTransformation:
        choices = {name: group_settings(settings, name, parameter) for name, parameter in params.items()}
        labels = {choice: f"group{number}" for number, choice in enumerate(sorted(set(choices.values())))}
        optimizers = {
            label: _OPTIMIZERS[settings.name](
                settings, make_schedule(config.schedule, settings.lr, config.steps, scale), decay
            )
            for (scale, decay), label in labels.items()
        }
        return optax.partition(optimizers, {name: labels[choice] for name, choice in choices.items()})

    def update(gradients: Any, state: optax.OptState, params: Any = None) -> tuple[optax.Updates, optax.OptState]:
        return grouped(params).update(gradients, state, params)

    clip = optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity()
    return optax.chain(clip, optax.GradientTransformation(lambda params: grouped(params).init(params), update))


def make_objective(
    config: ConfigDict, loss: LossFunction, paused: Mapping[Hashable, Collection[str]] | None = None
) -> Objective:
    """The objective that trains every parameter not in `optimizer.frozen` as the config says."""
    return Objective(
        loss,
        make_optimizer(config),
        trains=lambda name: not matches(name, config.optimizer.frozen),
        paused=paused or {},
        learning_rate=make_schedule(config.schedule, config.optimizer.lr, config.steps),
    )
