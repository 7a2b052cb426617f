"""The training loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.engine.task import Batch, Context, Loss, PerExample
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.imagenet import normalised
from jaxtrain.recipes.classify.metrics import accuracy, decide
from jaxtrain.recipes.classify.mixing import mixed
from jaxtrain.recipes.classify.model import make_model, transformed
from jaxtrain.trees import Variables

# From outputs and targets (B, K) to values whose mean is the loss.
_LOSSES: dict[str, Callable] = {
    "cross_entropy": optax.softmax_cross_entropy,
    "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "mse": optax.squared_error,
    "l1": lambda outputs, targets: jnp.abs(outputs - targets),
    "huber": optax.huber_loss,
}
_USUAL = {"multiclass": "cross_entropy", "regression": "mse"}


def criterion(config: ConfigDict) -> Callable[[Array, Array], Array]:
    name = _USUAL.get(config.data.kind, "binary_cross_entropy") if config.loss.name == "auto" else config.loss.name
    return load_function("loss.name", name, _LOSSES)


def soft_targets(data: ConfigDict, targets: Array, smoothing: float = 0.0) -> Array:
    """Float32 (B, outputs)."""
    if data.kind == "multiclass":
        return jnp.asarray(optax.smooth_labels(jax.nn.one_hot(targets, len(data.classes)), smoothing))
    return targets.reshape(len(targets), -1).astype(jnp.float32) * (1 - smoothing) + smoothing / 2


def classification_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    images, targets = normalised(batch["image"]), soft_targets(config.data, batch["target"], config.loss.smoothing)
    if config.mix.mixup or config.mix.cutmix:
        images, targets = mixed(config.mix, images, targets, context)
    model = make_model(config).clone(axis=context.axis if config.model.shared_bn else None)
    with evaluation_mode(config.optimizer.frozen):
        (outputs, _), mutable = model.apply(variables, images, context.keys, mutable=["batch_stats"])
    outputs = transformed(config, "model.train_outputs", outputs)

    # A mixed image counts as what it mostly shows.
    decided = decide(config.data.kind, outputs)
    truth = decide(config.data.kind, targets if config.data.kind == "regression" else targets - 0.5)
    metrics: dict[str, Any] = {"predicted": PerExample(decided), "target": PerExample(truth)}
    if config.data.kind != "regression":
        metrics["accuracy"] = accuracy(decided, truth)
    return Loss(criterion(config)(outputs, targets).mean(), metrics, mutable)
