"""The CTC loss: connectionist temporal classification (Graves et al., 2006)."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.layers import exact_products
from jaxtrain.recipes.speech.model import ModelSettings, Recogniser
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section, and the other settings that the loss depends on."""

    reduction: str
    batch_size: int
    blank: int
    model: ModelSettings

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(
            reduction=config.loss.reduction,
            batch_size=config.batch_size,
            blank=Vocabulary(config).blank,
            model=ModelSettings.from_config(config),
        )


def min_ctc_frames(labels: Any, label_counts: Any) -> Any:
    """Returns the fewest frames that can spell padded labels (..., N), which may be a NumPy or a JAX array.

    Each label needs one frame, and two equal neighbours need a blank between them.
    """
    xp = labels.__array_namespace__()
    repeats_previous = labels[..., 1:] == labels[..., :-1]
    is_label = xp.arange(1, labels.shape[-1]) < label_counts[..., None]
    return label_counts + (repeats_previous & is_label).sum(-1)


def ctc_losses(logits: Array, lengths: Array, labels: Array, label_counts: Array, blank: int) -> Array:
    """Returns the losses (B,) of logits (B, T, classes) and labels (B, N). With too few frames, a loss is 0."""
    is_padding_frame = jnp.arange(logits.shape[1]) >= lengths[:, None]
    is_padding_label = jnp.arange(labels.shape[1]) >= label_counts[:, None]
    with exact_products():  # optax picks the labels' log-probabilities by a product with one-hot rows.
        losses = optax.ctc_loss(
            logits, is_padding_frame.astype(jnp.float32), labels, is_padding_label.astype(jnp.float32), blank_id=blank
        )
    # For an impossible alignment optax gives a large finite loss, which would swamp the batch.
    return jnp.where(lengths >= min_ctc_frames(labels, label_counts), losses, 0)


def speech_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    model = Recogniser(settings.model, context.axis if settings.model.shared_bn else None)
    (logits, lengths, _), mutable = model.apply(variables, batch, keys=context.keys, mutable=["batch_stats"])
    loss = ctc_losses(logits, lengths, batch["labels"], batch["label_count"], settings.blank).mean()
    if settings.reduction == "sum":
        loss *= settings.batch_size  # The engine averages over devices and micro-batches, so this is the global sum.
    return Loss(loss, mutable=mutable)
