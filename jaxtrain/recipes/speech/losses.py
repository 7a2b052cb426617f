"""Connectionist temporal classification (Graves et al., 2006)."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.recipes.speech.model import Recogniser
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables


def frames_needed(labels: Any, counts: Any) -> Any:
    """For padded labels (..., N): one each, and a blank between two that are equal."""
    repeats = (labels[..., 1:] == labels[..., :-1]) & (
        labels.__array_namespace__().arange(1, labels.shape[-1]) < counts[..., None]
    )
    return counts + repeats.sum(-1)


def ctc(logits: Array, lengths: Array, labels: Array, counts: Array, blank: int) -> Array:
    """(B,), from logits (B, T, classes) and labels (B, N). It is 0 where there are too few frames for the labels."""
    past_frames, past_labels = (jnp.arange(x.shape[1]) >= n[:, None] for x, n in ((logits, lengths), (labels, counts)))
    losses = optax.ctc_loss(
        logits, past_frames.astype(jnp.float32), labels, past_labels.astype(jnp.float32), blank_id=blank
    )
    return jnp.where(lengths >= frames_needed(labels, counts), losses, 0)


def speech_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    model = Recogniser(config, context.axis if config.model.shared_bn else None)
    with evaluation_mode(config.optimizer.frozen):
        (logits, lengths, _), mutable = model.apply(variables, batch, keys=context.keys, mutable=["batch_stats"])
    mean = ctc(logits, lengths, batch["labels"], batch["label_count"], Vocabulary(config).blank).mean()
    return Loss(mean * config.batch_size if config.loss.reduction == "sum" else mean, mutable=mutable)
