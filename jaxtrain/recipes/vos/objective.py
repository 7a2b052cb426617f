"""The training loss of a batch of clips."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.data.images import VOID
from jaxtrain.engine.task import Batch, Context, Loss, Variables
from jaxtrain.nn.channels import argmax, log_softmax
from jaxtrain.recipes.vos import losses
from jaxtrain.recipes.vos.memory import Memory
from jaxtrain.recipes.vos.model import Features, Segmenter, full_size_logits
from jaxtrain.trees import select

# The phases of training: which labels the memory is written from.
TRUE_LABELS, PREDICTED_LABELS = "true labels", "predicted labels"


class Frames(NamedTuple):
    """What became of each frame of each clip."""

    losses: Array  # (T, B)
    ious: Array  # (T, B)
    predicted: Array  # (T, B, H, W)


def shuffled_identities(keys: Array, max_objects: int) -> Array:
    """(B, max_objects + 1): the identity channel of each label. Background keeps channel 0."""
    channels = jax.vmap(lambda key: jax.random.permutation(key, max_objects))(keys)
    return jnp.pad(channels + 1, ((0, 0), (1, 0)))


def run_clips(
    model: Segmenter, config: ConfigDict, variables: Variables, batch: Batch, context: Context, channels: Array
) -> Frames:
    """Labels frames 1.. of each clip from frame 0.

    batch: `frames` (B, T, H, W, 3), `labels` (B, T, H, W) and `object_count` (B,).
    channels: (B, max_objects + 1), the identity channel of each label.
    """
    images, labels, counts = batch["frames"].swapaxes(0, 1), batch["labels"].swapaxes(0, 1), batch["object_count"]
    length, clips, *size = labels.shape
    gap, own_labels = config.train.memory_gap, context.phase == PREDICTED_LABELS
    hard_share = losses.hard_pixel_share(context.step, config.loss.hard_ramp * config.steps, config.loss.hard_pixels)

    def dropout_keys(time: int | Array) -> Array:
        return jax.vmap(jax.random.fold_in, (0, None))(context.keys, time)

    def embed(net: Segmenter, labels: Array) -> Array:
        shuffled = jax.vmap(lambda table, x: table.at[x].get(mode="fill", fill_value=VOID))(channels, labels)
        return lax.stop_gradient(net.embed(shuffled)) if own_labels else net.embed(shuffled)

    def judge(net: Segmenter, x: Array, features: Features, labels: Array) -> Frames:
        logits = jax.vmap(lambda maps, order: maps[order])(net.decode(x, features), channels)
        logits = full_size_logits(logits, counts, tuple(size), model.aligned)
        scores, predicted = log_softmax(logits), argmax(logits)
        loss = losses.bootstrapped_cross_entropy(scores, labels, hard_share) + losses.soft_jaccard(scores, labels)
        return Frames(loss / 2, losses.mean_iou(predicted, labels, counts, model.max_objects), predicted)

    def advance(memories: list[Memory], frame: tuple[Array, Features, Array]) -> tuple[list[Memory], Frames]:
        time, features, labels = frame
        net = model.bind(variables)  # A bound module must not cross into a scan.
        x, kept = net.propagate(features.top, memories, dropout_keys(time))
        result = judge(net, x, features, labels)
        entries = net.entries(kept, embed(net, result.predicted if own_labels else labels))
        memories = [memory._replace(short=entry) for memory, entry in zip(memories, entries, strict=True)]
        if slots > 1:
            stored = [memory.stored(memory.short, memory.filled) for memory in memories]
            memories = select(time % gap == 0, stored, memories)
        return memories, result

    net = model.bind(variables)
    features = net.encode(images.reshape(length * clips, *images.shape[2:]))
    reference = jax.tree.map(lambda x: x[:clips], features)
    later = jax.tree.map(lambda x: x[clips:].reshape(length - 1, clips, *x.shape[1:]), features)

    x, entries = net.refer(reference.top, embed(net, labels[0]), dropout_keys(0))
    slots = 1 + (length - 2) // gap  # Nothing reads the last frame's entry.
    memories = [Memory.of(entry, slots) for entry in entries]
    _, propagated = lax.scan(advance, memories, (jnp.arange(1, length), later, labels[1:]))
    first = judge(net, x, reference, labels[0])
    return jax.tree.map(lambda head, tail: jnp.concatenate([head[None], tail]), first, propagated)


def total_loss(config: ConfigDict, frames: Frames, step: Array) -> Array:
    """The propagated frames' loss, plus the reference frame's under a weight that fades to zero."""
    fade_steps = config.loss.aux_ratio * config.steps + 1e-5
    aux_weight = config.loss.aux_weight * jnp.maximum(fade_steps - step, 0) / fade_steps
    return aux_weight * frames.losses[0].mean() + frames.losses[1:].mean()


def clip_loss(model: Segmenter, config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    channels = shuffled_identities(context.keys, model.max_objects)
    frames = run_clips(model, config, variables, batch, context, channels)
    has_objects = batch["object_count"] > 0
    metrics = {"objects": batch["object_count"].mean()}
    metrics["iou"] = Average.from_model_output(frames.ious[1:].mean(0), mask=has_objects)
    for time, (loss, iou) in enumerate(zip(frames.losses, frames.ious, strict=True)):
        metrics[f"loss_frame{time}"] = loss.mean()
        metrics[f"iou_frame{time}"] = Average.from_model_output(iou, mask=has_objects)
    return Loss(total_loss(config, frames, context.step), metrics)
