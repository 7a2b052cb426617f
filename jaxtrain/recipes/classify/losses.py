"""The training loss of classification and regression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.config.settings import settings_from
from jaxtrain.engine.task import Batch, Context, Loss, PerExample
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.recipes.classify.metrics import accuracy, to_predictions
from jaxtrain.recipes.classify.mixing import MixSettings, mix_batch
from jaxtrain.recipes.classify.model import ModelSettings, make_model, transform_outputs
from jaxtrain.trees import Variables

# Each maps outputs and targets, both (B, K), to values whose mean is the loss.
_CRITERIA: dict[str, Callable] = {
    "cross_entropy": optax.softmax_cross_entropy,
    "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "mse": optax.squared_error,
    "l1": lambda outputs, targets: jnp.abs(outputs - targets),
    "huber": optax.huber_loss,
}
_DEFAULT_CRITERIA = {
    "multiclass": "cross_entropy",
    "binary": "binary_cross_entropy",
    "multilabel": "binary_cross_entropy",
    "regression": "mse",
}


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section, and the other settings that the loss depends on."""

    name: str
    smoothing: float
    target_kind: str  # The config's `data.kind`.
    class_count: int
    mix: MixSettings
    model: ModelSettings

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.loss,
            target_kind=config.data.kind,
            class_count=len(config.data.classes),
            mix=settings_from(MixSettings, config.mix),
            model=ModelSettings.from_config(config),
        )


def load_criterion(settings: LossSettings) -> Callable[[Array, Array], Array]:
    """Returns the function that `loss.name` selects."""
    name = _DEFAULT_CRITERIA[settings.target_kind] if settings.name == "auto" else settings.name
    return load_function("loss.name", name, _CRITERIA)


def soft_targets(settings: LossSettings, targets: Array, smoothing: float = 0.0) -> Array:
    """Returns the targets as float32 (B, K), the shape of the network's outputs, with label smoothing."""
    if settings.target_kind == "multiclass":
        return jnp.asarray(optax.smooth_labels(jax.nn.one_hot(targets, settings.class_count), smoothing))
    return targets.reshape(len(targets), -1).astype(jnp.float32) * (1 - smoothing) + smoothing / 2


def evaluation_losses(settings: LossSettings, outputs: Array, targets: Array) -> Array:
    """Returns the criterion's unreduced values, without label smoothing."""
    return load_criterion(settings)(outputs, soft_targets(settings, targets))


def classification_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    images = imagenet_normalise(batch["image"])
    targets = soft_targets(settings, batch["target"], settings.smoothing)
    if settings.mix.enabled:
        images, targets = mix_batch(settings.mix, images, targets, context)
    model = make_model(settings.model, context.axis)
    (outputs, features), mutable = model.apply(variables, images, context.keys, mutable=["batch_stats"])
    outputs = transform_outputs(outputs, settings.model.train_outputs, "model.train_outputs")
    metrics = _training_metrics(settings.target_kind, outputs, targets)
    return Loss(
        load_criterion(settings)(outputs, targets).mean(),
        metrics,
        mutable,
        outputs={"logits": outputs, "features": features},
    )


def _training_metrics(kind: str, outputs: Array, targets: Array) -> dict[str, Any]:
    """Returns the batch's accuracy, and the predictions and targets from which an epoch's scores are computed."""
    predicted = to_predictions(kind, outputs)
    if kind == "regression":
        return {"predicted": PerExample(predicted), "target": PerExample(targets)}
    # Shifted soft targets can be read like logits, so a mixed image counts as the class that it mostly shows.
    labels = to_predictions(kind, targets - 0.5)
    return {"predicted": PerExample(predicted), "target": PerExample(labels), "accuracy": accuracy(predicted, labels)}
