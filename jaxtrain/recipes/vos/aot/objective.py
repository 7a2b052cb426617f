"""The training loss of a batch of clips."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.masks import VOID
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.channels import argmax
from jaxtrain.nn.fusion import keeping_only_products
from jaxtrain.recipes.vos.aot import losses
from jaxtrain.recipes.vos.aot.memory import Memory
from jaxtrain.recipes.vos.aot.model import Features, Segmenter, full_size_logits
from jaxtrain.recipes.vos.data.clips import ClipSettings
from jaxtrain.trees import Variables


class Phase(NamedTuple):
    predicted_labels: bool  # Whether the memory is written from them, rather than from the true ones.
    auxiliary_loss: bool  # Whether it still has a weight.


@dataclass(frozen=True)
class TrainingSettings:
    """The config's `train` and `loss` sections, and the few other settings that the loss depends on."""

    steps: int
    reference_frames: int  # How many frames of a clip come with their labels.
    rematerialise: bool
    frozen: tuple[str, ...]
    memory_gap: int
    seq_start_ratio: float
    use_prev_prob: bool
    aux_weight: float
    aux_ratio: float
    hard_pixels: float
    hard_ramp: float

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            {**config.train, **config.loss},
            steps=config.steps,
            reference_frames=ClipSettings.from_config(config.data).reference_frames,
            rematerialise=config.model.rematerialise,
            frozen=tuple(config.optimizer.frozen),
        )

    def phase_at(self, step: int) -> Phase:
        predicted_labels = step >= int(self.steps * self.seq_start_ratio)
        return Phase(predicted_labels, auxiliary_loss=self.aux_weight > 0 and step < self.aux_ratio * self.steps)


class Frames(NamedTuple):
    """What became of each frame of each clip."""

    losses: Array  # (T, B)
    ious: Array  # (T, B)
    predicted: Array  # (T, B, H, W)


def shuffled_identities(keys: Array, max_objects: int) -> Array:
    """(B, max_objects + 1): the identity channel of each label. Background keeps channel 0."""
    channels = jax.vmap(lambda key: jax.random.permutation(key, max_objects))(keys)
    return jnp.pad(channels + 1, ((0, 0), (1, 0)))


def _reordered(maps: Array, order: Array) -> Array:
    return jax.vmap(lambda example, channels: example[channels])(maps, order)


@dataclass(frozen=True)
class ClipPass:
    """The network's way through a batch of `frames` (B, T, H, W, 3), `labels` (B, T, H, W) and `object_count` (B,)."""

    model: Segmenter
    settings: TrainingSettings
    variables: Variables
    batch: Batch
    context: Context
    channels: Array  # (B, max_objects + 1): the identity channel of each label.

    def run(self) -> tuple[Frames, dict[str, Any]]:
        """Labels the later frames from the reference frames. Also returns new BatchNorm statistics, if any."""
        labels, given = self.batch["labels"].swapaxes(0, 1), self.settings.reference_frames
        features, mutable = self._encode()
        references = [
            self._maybe_remat(self._refer)(time, jax.tree.map(lambda x, t=time: x[t], features), labels[time])
            for time in range(given)
        ]

        slots = given + (len(labels) - given - 1) // self.settings.memory_gap  # Nothing reads the last frame.
        memories = [Memory.of(entry, slots) for entry in references[0][0]]
        for entries, _ in references[1:]:
            memories = [m.stored(entry)._replace(short=entry) for m, entry in zip(memories, entries, strict=True)]
        later = jax.tree.map(lambda x: x[given:], (jnp.arange(len(labels)), features, labels))
        _, propagated = lax.scan(self._maybe_remat(self._propagate), memories, later)
        first = jax.tree.map(lambda *x: jnp.stack(x), *(result for _, result in references))
        return jax.tree.map(lambda *x: jnp.concatenate(x), first, propagated), mutable

    @property
    def _net(self) -> Segmenter:
        return self.model.bind(self.variables)  # Bound at each use, because a bound module must not enter a scan.

    @property
    def _phase(self) -> Phase:
        return cast(Phase, self.context.phase)

    def _maybe_remat(self, function: Callable) -> Callable:
        """With `model.rematerialise`, the backward pass computes the function again instead of keeping its insides."""
        return jax.checkpoint(lambda *arguments: function(*arguments)) if self.settings.rematerialise else function

    def _keys(self, time: int | Array) -> Array:
        return jax.vmap(jax.random.fold_in, (0, None))(self.context.keys, time)

    def _encode(self) -> tuple[Features, Any]:
        """All frames as one batch. The features are (T, B, h, w, C)."""
        images = self.batch["frames"].swapaxes(0, 1)
        keys = jax.vmap(self._keys)(jnp.arange(len(images)))
        if self.settings.rematerialise and self.model.frozen_bn:  # Live statistics need all frames at once.
            return lax.map(self._maybe_remat(lambda frame: self._net.encode(*frame)), (images, keys)), {}
        features, mutable = self.model.clone(axis=self.context.axis).apply(
            self.variables, lax.collapse(images, 0, 2), keys.ravel(), method="encode", mutable=["batch_stats"]
        )
        return jax.tree.map(lambda x: x.reshape(*images.shape[:2], *x.shape[1:]), features), mutable

    def _embed(self, labels: Array, keys: Array) -> Array:
        """Of labels (B, H, W), or of their probabilities (B, C, H, W)."""
        if labels.ndim == 4:
            shuffled = _reordered(labels, jnp.argsort(self.channels))
        else:
            shuffled = jax.vmap(lambda table, x: table.at[x].get(mode="fill", fill_value=VOID))(self.channels, labels)
        identities = self._net.embed(shuffled, keys)
        return lax.stop_gradient(identities) if self._phase.predicted_labels else identities

    def _frame_loss(self, x: Array, features: Features, labels: Array) -> tuple[Frames, Array]:
        """One frame's result, and its logits (B, C, H, W)."""
        settings, counts = self.settings, self.batch["object_count"]
        logits = _reordered(self._net.decode(x, features), self.channels)
        logits = full_size_logits(logits, counts, labels.shape[1:], self.model.aligned)
        predicted = argmax(logits)
        share = losses.hard_pixel_share(self.context.step, settings.hard_ramp * settings.steps, settings.hard_pixels)
        loss = jnp.add(*losses.cross_entropy_and_jaccard(logits, labels, share)) / 2
        return Frames(loss, losses.mean_iou(predicted, labels, counts, self.model.max_objects), predicted), logits

    def _refer(self, time: int, features: Features, labels: Array) -> tuple[list, Frames]:
        keys = self._keys(time)
        x, entries = self._net.refer(features.top, self._embed(labels, keys), keys)
        result = self._frame_loss(x, features, labels)[0]
        return entries, result if self._phase.auxiliary_loss else lax.stop_gradient(result)

    def _propagate(self, memories: list[Memory], frame: tuple[Array, Features, Array]) -> tuple[list[Memory], Frames]:
        time, features, labels = frame
        keys, settings = self._keys(time), self.settings
        x, kept = keeping_only_products(lambda *x: self._net.propagate(*x))(features.top, memories, keys)
        result, logits = self._frame_loss(x, features, labels)
        if self._phase.predicted_labels:
            labels = jax.nn.softmax(logits, 1) if settings.use_prev_prob else result.predicted
        entries = keeping_only_products(lambda kept, x: self._net.entries(kept, self._embed(x, keys)))(kept, labels)
        memories = [memory._replace(short=entry) for memory, entry in zip(memories, entries, strict=True)]
        given = self.settings.reference_frames
        if memories[0].slots > given:
            stored = [memory.stored(memory.short) for memory in memories]
            memories = optax.tree.where((time - given + 1) % settings.memory_gap == 0, stored, memories)
        return memories, result


def total_loss(settings: TrainingSettings, frames: Frames, step: Array) -> Array:
    """The propagated frames' loss, plus the reference frames' under a weight that fades to zero."""
    given, fade_steps = settings.reference_frames, settings.aux_ratio * settings.steps + 1e-5
    aux_weight = settings.aux_weight * jnp.maximum(fade_steps - step, 0) / fade_steps
    return aux_weight * frames.losses[:given].mean() + frames.losses[given:].mean()


def clip_loss(
    model: Segmenter, settings: TrainingSettings, variables: Variables, batch: Batch, context: Context
) -> Loss:
    channels = shuffled_identities(context.keys, model.max_objects)
    with evaluation_mode(settings.frozen):
        frames, mutable = ClipPass(model, settings, variables, batch, context, channels).run()
    has_objects = batch["object_count"] > 0
    metrics = {"objects": batch["object_count"].mean()}
    metrics["iou"] = Average.from_model_output(frames.ious[settings.reference_frames :].mean(0), mask=has_objects)
    for time, (loss, iou) in enumerate(zip(frames.losses, frames.ious, strict=True)):
        metrics[f"loss_frame{time}"] = loss.mean()
        metrics[f"iou_frame{time}"] = Average.from_model_output(iou, mask=has_objects)
    return Loss(total_loss(settings, frames, context.step), metrics, mutable)
