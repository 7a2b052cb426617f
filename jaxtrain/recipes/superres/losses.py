"""The model's and the critic's losses, and their terms for each example."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.image_quality import ssim
from jaxtrain.recipes.superres.model import ModelOutput, ModelSettings, Networks, make_networks
from jaxtrain.trees import Variables

Criterion = Callable[[ModelOutput, Array], Array]  # Maps the output and targets (B, H, W, C) to losses (B,).

_IMAGE_AXES = (1, 2, 3)
_MAX_LABEL_NOISE = 0.1


def _binary_cross_entropy(output: ModelOutput, target: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(output.logits, target.clip(0, 1)).mean(_IMAGE_AXES)


_CRITERIA: dict[str, Criterion] = {
    "bce": _binary_cross_entropy,
    "mse": lambda output, target: ((output.images - target) ** 2).mean(_IMAGE_AXES),
    "mae": lambda output, target: abs(output.images - target).mean(_IMAGE_AXES),
    "ssim": lambda output, target: 1 - ssim(output.images, target),
}


@dataclass(frozen=True)
class LossSettings:
    """The settings that both losses depend on."""

    name: str  # The config's `loss.name`.
    model: ModelSettings

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(config.loss.name, ModelSettings.from_config(config))


def load_criterion(name: str) -> Criterion:
    return load_function("loss.name", name, _CRITERIA)


def model_terms(
    settings: LossSettings, variables: Variables, output: ModelOutput, target: Array, keys: Array | None = None
) -> dict[str, Array]:
    """Returns each example's `reconstruction` loss (B,), and its `loss`, which adds the adversarial term."""
    critic = settings.model.critic
    reconstruction = load_criterion(settings.name)(output, target)
    total = reconstruction
    if critic.enabled and critic.weight:
        real_probability = jax.nn.sigmoid(_discriminate(settings, variables, output.images, keys))
        total = reconstruction + critic.weight * (1 - real_probability)
    return {"loss": total, "reconstruction": reconstruction}


def critic_terms(
    settings: LossSettings, variables: Variables, output: Array, target: Array, context: Context | None = None
) -> dict[str, Array]:
    """Returns the critic's `loss` (B,), and its probabilities (B,) for the targets (`real`) and outputs (`fake`).

    Without a context, there is neither dropout nor label smoothing.
    """
    terms = {}
    loss = jnp.zeros(len(output))
    for name, images, label in (("real", target, 1), ("fake", output, 0)):
        keys = context.drawing_for(name).keys if context else None
        noise: Array | float = 0.0
        if keys is not None and settings.model.critic.label_smoothing:
            noise = jax.vmap(jax.random.uniform)(keys)
        logits = _discriminate(settings, variables, images, keys)
        smoothed_label = abs(label - _MAX_LABEL_NOISE * noise)  # Either label moves towards the other.
        loss += optax.sigmoid_binary_cross_entropy(logits, smoothed_label) / 2
        terms[name] = jax.nn.sigmoid(logits)
    return terms | {"loss": loss}


def critic_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    # The model gets the same dropout keys as in its own update, so that both losses see the same output.
    output, _ = _restore(settings, variables, batch, context)
    terms = critic_terms(settings, variables, output.images, batch["target"], context)
    loss = terms.pop("loss").mean()
    return Loss(loss, terms)


def model_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    target = batch["target"]
    output, mutable = _restore(settings, variables, batch, context)
    terms = model_terms(settings, variables, output, target, context.drawing_for("score").keys)
    nmse = Average(((output.images - target) ** 2).sum(), (target**2).sum())
    loss = terms.pop("loss").mean()
    return Loss(loss, terms | {"nmse": nmse}, mutable)


def _restore(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Any:
    """Returns the model's output in training mode, and the updated BatchNorm statistics."""
    networks = make_networks(settings.model, context.axis)
    return networks.apply(variables, batch["input"], context.keys, method=Networks.restore, mutable=["batch_stats"])


def _discriminate(settings: LossSettings, variables: Variables, images: Array, keys: Array | None) -> Any:
    return make_networks(settings.model).apply(variables, images, keys, method=Networks.discriminate)
