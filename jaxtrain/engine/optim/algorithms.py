"""The update rules that `optimizer.name` chooses from. Whatever has no config key is at PyTorch's default.

Checkpoints name an optimiser's arrays by their position in its optax chain, so changing a chain needs a migration.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from jaxtrain.engine.optim import transforms

_ASGD_DECAY = 1e-4  # PyTorch calls this `lambd`.


class Hyperparameters(NamedTuple):
    """The hyperparameters of one parameter group."""

    learning_rate: optax.Schedule
    weight_decay: float
    momentum: float  # SGD's momentum or Adam's beta1. It is traced if onecycle varies it.
    beta2: float
    epsilon: float
    nesterov: bool
    dampening: float


def _with_l2_decay(hyper: Hyperparameters, *rules: optax.GradientTransformation) -> optax.GradientTransformation:
    """Adds the weight decay to the gradient before the rules see it."""
    return optax.chain(optax.add_decayed_weights(hyper.weight_decay), *rules)


def _with_decoupled_decay(hyper: Hyperparameters, rule: optax.GradientTransformation) -> optax.GradientTransformation:
    """Adds the weight decay to the rule's direction, as AdamW does, and then applies the learning rate."""
    return optax.chain(
        rule, optax.add_decayed_weights(hyper.weight_decay), optax.scale_by_learning_rate(hyper.learning_rate)
    )


def _sgd(hyper: Hyperparameters) -> optax.GradientTransformation:
    sgd = optax.sgd(hyper.learning_rate, hyper.momentum, hyper.nesterov)
    if hyper.dampening:
        return _with_l2_decay(hyper, transforms.dampen(hyper.dampening), sgd)
    return _with_l2_decay(hyper, sgd)


def _adam(hyper: Hyperparameters) -> optax.GradientTransformation:
    return _with_l2_decay(hyper, optax.adam(hyper.learning_rate, hyper.momentum, hyper.beta2, hyper.epsilon))


def _adamw(hyper: Hyperparameters) -> optax.GradientTransformation:
    return optax.adamw(hyper.learning_rate, hyper.momentum, hyper.beta2, hyper.epsilon, weight_decay=hyper.weight_decay)


def _radam(hyper: Hyperparameters) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(hyper.momentum, hyper.beta2, hyper.epsilon)
    return _with_decoupled_decay(hyper, transforms.rectify(adam, hyper.momentum, hyper.beta2))


def _scale_by_belief(hyper: Hyperparameters) -> optax.GradientTransformation:
    return optax.scale_by_belief(hyper.momentum, hyper.beta2, hyper.epsilon, eps_root=hyper.epsilon)


def _adabelief(hyper: Hyperparameters) -> optax.GradientTransformation:
    return _with_decoupled_decay(hyper, _scale_by_belief(hyper))


def _rectified_adabelief(hyper: Hyperparameters) -> optax.GradientTransformation:
    return _with_decoupled_decay(hyper, transforms.rectify(_scale_by_belief(hyper), hyper.momentum, hyper.beta2))


def _adamax(hyper: Hyperparameters) -> optax.GradientTransformation:
    return _with_l2_decay(hyper, optax.adamax(hyper.learning_rate, hyper.momentum, hyper.beta2, hyper.epsilon))


def _adadelta(hyper: Hyperparameters) -> optax.GradientTransformation:
    return _with_l2_decay(hyper, optax.adadelta(hyper.learning_rate))


def _adagrad(hyper: Hyperparameters) -> optax.GradientTransformation:
    return _with_l2_decay(hyper, optax.adagrad(hyper.learning_rate, initial_accumulator_value=0, eps=1e-20))


def _rmsprop(hyper: Hyperparameters) -> optax.GradientTransformation:
    return _with_l2_decay(hyper, optax.rmsprop(hyper.learning_rate, decay=0.99, eps=hyper.epsilon, eps_in_sqrt=False))


def _asgd(hyper: Hyperparameters) -> optax.GradientTransformation:
    """Takes the steps of PyTorch's ASGD, without keeping the average of the iterates."""

    def step_size(updates: Any) -> Any:
        return hyper.learning_rate(updates) / (1 + _ASGD_DECAY * hyper.learning_rate(updates) * updates) ** 0.75

    return _with_l2_decay(hyper, optax.chain(optax.add_decayed_weights(_ASGD_DECAY), optax.sgd(step_size)))


ALGORITHMS: dict[str, Callable[[Hyperparameters], optax.GradientTransformation]] = {
    "adamax": _adamax,
    "adadelta": _adadelta,
    "adagrad": _adagrad,
    "rmsprop": _rmsprop,
    "asgd": _asgd,
    "sgd": _sgd,
    "adam": _adam,
    "adamw": _adamw,
    "radam": _radam,
    "adabelief": _adabelief,
    "rectified_adabelief": _rectified_adabelief,
}
