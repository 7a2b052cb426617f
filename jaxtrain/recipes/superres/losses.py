"""The two objectives, and their terms for each example (B,)."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from clu.metrics import Average
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.image_quality import ssim
from jaxtrain.recipes.superres.model import Networks, Restored, make_networks
from jaxtrain.trees import Variables

_PIXELS = (1, 2, 3)
_LABEL_NOISE = 0.1
_LOSSES: dict[str, Callable[[Restored, Array], Array]] = {
    "bce": lambda output, target: optax.sigmoid_binary_cross_entropy(output.logits, target.clip(0, 1)).mean(_PIXELS),
    "mse": lambda output, target: ((output.images - target) ** 2).mean(_PIXELS),
    "mae": lambda output, target: abs(output.images - target).mean(_PIXELS),
    "ssim": lambda output, target: 1 - ssim(output.images, target),
}


def criterion(config: ConfigDict) -> Callable[[Restored, Array], Array]:
    return load_function("loss.name", config.loss.name, _LOSSES)


def model_terms(
    config: ConfigDict, variables: Variables, output: Restored, target: Array, keys: Array | None = None
) -> dict[str, Array]:
    reconstruction = total = criterion(config)(output, target)
    if config.critic.name != "none" and config.critic.weight:
        total += config.critic.weight * (1 - jax.nn.sigmoid(_judged(config, variables, output.images, keys)))
    return {"loss": total, "reconstruction": reconstruction}


def critic_terms(
    config: ConfigDict, variables: Variables, output: Array, target: Array, context: Context | None = None
) -> dict[str, Array]:
    """Without a context, nothing is random."""
    terms, loss = {}, jax.numpy.zeros(len(output))
    for name, images, label in (("real", target, 1), ("fake", output, 0)):
        keys = context.drawing_for(name).keys if context else None
        noise = jax.vmap(jax.random.uniform)(keys) if keys is not None and config.critic.label_smoothing else 0
        logits = _judged(config, variables, images, keys)
        loss += optax.sigmoid_binary_cross_entropy(logits, abs(label - _LABEL_NOISE * noise)) / 2
        terms[name] = jax.nn.sigmoid(logits)
    return terms | {"loss": loss}


def critic_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    # With the keys that the model's own turn has, so that both see one output.
    output, _ = _restored(config, variables, batch, context)
    terms = critic_terms(config, variables, output.images, batch["target"], context)
    return Loss(terms.pop("loss").mean(), terms)


def model_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    (output, mutable), target = _restored(config, variables, batch, context), batch["target"]
    terms = model_terms(config, variables, output, target, context.drawing_for("score").keys)
    nmse = Average(((output.images - target) ** 2).sum(), (target**2).sum())
    return Loss(terms.pop("loss").mean(), terms | {"nmse": nmse}, mutable)


def _restored(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Any:
    """With the BatchNorm statistics that it leaves."""
    networks = make_networks(config, context.axis)
    with evaluation_mode(config.optimizer.frozen):
        return networks.apply(variables, batch["input"], context.keys, method=Networks.restore, mutable=["batch_stats"])


def _judged(config: ConfigDict, variables: Variables, images: Array, keys: Array | None) -> Any:
    return make_networks(config).apply(variables, images, keys, method=Networks.judge)
