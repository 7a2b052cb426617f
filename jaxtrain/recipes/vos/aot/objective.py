"""The training loss of AOT and DeAOT, which propagates the labels of reference frames through a batch of clips."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.masks import VOID
from jaxtrain.engine.sweep import swept
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.channels import argmax
from jaxtrain.nn.fusion import remat_elementwise
from jaxtrain.recipes.vos.aot import losses
from jaxtrain.recipes.vos.aot.blocks import PendingEntry
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.recipes.vos.aot.model import Features, Segmenter, full_size_logits
from jaxtrain.recipes.vos.data.clips import ClipSettings
from jaxtrain.trees import Variables


class Phase(NamedTuple):
    """The static switches of the loss. Each combination compiles the training step once."""

    predicted_labels: bool  # Whether the memory stores predicted labels instead of the true ones (teacher forcing).
    auxiliary_loss: bool  # Whether the loss on the reference frames still has a weight above 0.


@dataclass(frozen=True)
class TrainingSettings:
    """The config's `train` and `loss` sections, and the few other settings that the loss depends on."""

    steps: int
    reference_frames: int  # The number of frames at the start of a clip whose labels the network is given.
    rematerialise: bool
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
        )

    @property
    def ramps(self) -> dict[str, tuple[int, int]]:
        ramps = {}
        if self.hard_pixels < 1:
            text = f"The loss narrows to the hardest {self.hard_pixels:.0%} of the pixels, which raises it by design"
            ramps[text] = 0, int(self.hard_ramp * self.steps)
        if self.aux_weight and self.aux_ratio:
            ramps["The loss on the reference frame fades out"] = 0, int(self.aux_ratio * self.steps)
        return ramps

    def phase_at(self, step: int) -> Phase:
        return Phase(
            predicted_labels=step >= int(self.steps * self.seq_start_ratio),
            auxiliary_loss=self.aux_weight > 0 and step < self.aux_ratio * self.steps,
        )


class FrameResults(NamedTuple):
    """The results for each frame of each clip. For a single frame, they lack the axis T."""

    losses: Array  # (T, B)
    ious: Array  # (T, B)
    predicted: Array  # (T, B, H, W)
    logits: Array  # (T, B, C, H, W)
    features: Array  # (T, B, h, w, D): the encoder's third map, at stride 16.


def shuffled_identities(keys: Array, max_objects: int) -> Array:
    """Returns a random identity channel (B, max_objects + 1) for each label. The background keeps channel 0."""
    permutations = jax.vmap(lambda key: jax.random.permutation(key, max_objects))(keys)
    return jnp.pad(permutations + 1, ((0, 0), (1, 0)))


def _permute_channels(maps: Array, order: Array) -> Array:
    """Reorders the channels of maps (B, C, H, W) by each example's `order` (B, C)."""
    return jax.vmap(lambda example, channels: example[channels])(maps, order)


def _look_up_channels(channels: Array, labels: Array) -> Array:
    """Replaces one example's labels (H, W) by their identity channels. Void is out of range, and stays void."""
    return channels.at[labels].get(mode="fill", fill_value=VOID)


@dataclass(frozen=True)
class ClipPass:
    """The forward pass over a batch of `frames` (B, T, H, W, 3), `labels` (B, T, H, W) and `object_count` (B,)."""

    model: Segmenter
    settings: TrainingSettings
    variables: Variables
    batch: Batch
    context: Context
    channels: Array  # (B, max_objects + 1): the identity channel of each label.

    def run(self) -> tuple[FrameResults, dict[str, Any]]:
        """Returns the results of all frames, and the updated BatchNorm statistics, if there are any."""
        labels = self.batch["labels"].swapaxes(0, 1)
        reference_count = self.settings.reference_frames
        features, mutable = self._encode()

        reference_entries, reference_results = [], []
        for time in range(reference_count):
            frame_features = jax.tree.map(itemgetter(time), features)
            entries, results = self._maybe_remat(self._reference_step)(time, frame_features, labels[time])
            reference_entries.append(entries)
            reference_results.append(results)

        memories = self._initial_memories(reference_entries, clip_length=len(labels))
        later_frames = jax.tree.map(lambda x: x[reference_count:], (jnp.arange(len(labels)), features, labels))
        _, later_results = lax.scan(self._maybe_remat(self._propagation_step), memories, later_frames)
        first_results = jax.tree.map(lambda *x: jnp.stack(x), *reference_results)
        return jax.tree.map(lambda *x: jnp.concatenate(x), first_results, later_results), mutable

    @property
    def _network(self) -> Segmenter:
        # The model is bound at each use, because a bound module must not cross into a JAX transformation.
        return self.model.bind(self.variables)

    @property
    def _phase(self) -> Phase:
        return cast(Phase, self.context.phase)

    def _maybe_remat(self, function: Callable) -> Callable:
        """Applies gradient checkpointing to the function if `model.rematerialise` is set."""
        if not self.settings.rematerialise:
            return function
        return jax.checkpoint(lambda *arguments: function(*arguments))

    def _dropout_keys(self, time: int | Array) -> Array:
        return jax.vmap(jax.random.fold_in, (0, None))(self.context.keys, time)

    def _encode(self) -> tuple[Features, Any]:
        """Returns the features (T, B, h, w, C) of all frames, and the updated BatchNorm statistics."""
        images = self.batch["frames"].swapaxes(0, 1)
        keys = jax.vmap(self._dropout_keys)(jnp.arange(len(images)))
        # Encoding one frame at a time saves memory, but BatchNorm in training mode needs all frames in one batch.
        if self.settings.rematerialise and self.model.frozen_bn:
            encode_frame = self._maybe_remat(lambda frame: self._network.encode(*frame))
            return lax.map(encode_frame, (images, keys)), {}
        features, mutable = self.model.clone(axis=self.context.axis).apply(
            self.variables, lax.collapse(images, 0, 2), keys.ravel(), method="encode", mutable=["batch_stats"]
        )
        return jax.tree.map(lambda x: x.reshape(*images.shape[:2], *x.shape[1:]), features), mutable

    def _initial_memories(self, reference_entries: list[list[Entry]], clip_length: int) -> list[Memory]:
        """Returns each block's memory of the reference frames, with a slot for each frame that will be stored later."""
        reference_count = len(reference_entries)
        # The last frame needs no slot, because no later one reads it.
        slots = reference_count + (clip_length - reference_count - 1) // self.settings.memory_gap
        memories = [Memory.of(entry, slots) for entry in reference_entries[0]]
        for entries in reference_entries[1:]:
            memories = [
                memory.with_long_term(entry).with_short_term(entry)
                for memory, entry in zip(memories, entries, strict=True)
            ]
        return memories

    def _embed(self, labels: Array, keys: Array) -> Array:
        """Returns the identity embedding of labels (B, H, W) or probabilities (B, C, H, W), in shuffled channels."""
        if labels.ndim == 4:
            shuffled = _permute_channels(labels, jnp.argsort(self.channels))
        else:
            shuffled = jax.vmap(_look_up_channels)(self.channels, labels)
        identities = self._network.embed(shuffled, keys)
        return lax.stop_gradient(identities) if self._phase.predicted_labels else identities

    def _frame_loss(self, decoder_input: Array, features: Features, labels: Array) -> FrameResults:
        settings = self.settings
        object_counts = self.batch["object_count"]
        logits = _permute_channels(self._network.decode(decoder_input, features), self.channels)
        logits = full_size_logits(logits, object_counts, labels.shape[1:], self.model.aligned)
        predicted = argmax(logits)
        ramp_steps = swept(settings.hard_ramp * settings.steps)
        hard_fraction = losses.hard_pixel_fraction(self.context.step, ramp_steps, settings.hard_pixels)
        cross_entropy, jaccard = losses.cross_entropy_and_jaccard(logits, labels, hard_fraction)
        loss = (cross_entropy + jaccard) / 2
        iou = losses.mean_iou(predicted, labels, object_counts, self.model.max_objects)
        return FrameResults(loss, iou, predicted, logits, features.stride16)

    def _reference_step(self, time: int, features: Features, labels: Array) -> tuple[list[Entry], FrameResults]:
        keys = self._dropout_keys(time)
        decoder_input, entries = self._network.refer(features.top, self._embed(labels, keys), keys)
        results = self._frame_loss(decoder_input, features, labels)
        if not self._phase.auxiliary_loss:
            results = lax.stop_gradient(results)  # Their weight is 0, so the backward pass can skip this decoder.
        return entries, results

    def _propagation_step(
        self, memories: list[Memory], frame: tuple[Array, Features, Array]
    ) -> tuple[list[Memory], FrameResults]:
        """Predicts one frame from the memories, and adds it to them. This is the body of the scan over time."""
        time, features, labels = frame
        keys = self._dropout_keys(time)

        @remat_elementwise
        def propagate(top: Array, memories: list[Memory], keys: Array) -> tuple[Array, list[PendingEntry]]:
            return self._network.propagate(top, memories, keys)

        @remat_elementwise
        def make_entries(kept: list[PendingEntry], memory_labels: Array) -> list[Entry]:
            return self._network.entries(kept, self._embed(memory_labels, keys))

        decoder_input, kept = propagate(features.top, memories, keys)
        results = self._frame_loss(decoder_input, features, labels)
        if not self._phase.predicted_labels:
            memory_labels = labels
        elif self.settings.use_prev_prob:
            memory_labels = jax.nn.softmax(results.logits, 1)
        else:
            memory_labels = results.predicted
        return self._update_memories(memories, make_entries(kept, memory_labels), time), results

    def _update_memories(self, memories: list[Memory], entries: list[Entry], time: Array) -> list[Memory]:
        """Makes a frame the short-term memory and, every `train.memory_gap` frames, adds it to the long-term one."""
        memories = [memory.with_short_term(entry) for memory, entry in zip(memories, entries, strict=True)]
        reference_count = self.settings.reference_frames
        if memories[0].slots <= reference_count:
            return memories
        extended = [memory.with_long_term(memory.short) for memory in memories]
        frames_since_reference = time - reference_count + 1
        return optax.tree.where(frames_since_reference % self.settings.memory_gap == 0, extended, memories)


def total_loss(settings: TrainingSettings, results: FrameResults, step: Array) -> Array:
    """Returns the propagated frames' loss plus the reference frames' auxiliary loss, whose weight decays to 0."""
    reference_count = settings.reference_frames
    decay_steps = swept(settings.aux_ratio * settings.steps + 1e-5)
    aux_weight = settings.aux_weight * jnp.maximum(decay_steps - step, 0) / decay_steps
    return aux_weight * results.losses[:reference_count].mean() + results.losses[reference_count:].mean()


def clip_loss(
    model: Segmenter, settings: TrainingSettings, variables: Variables, batch: Batch, context: Context
) -> Loss:
    """Returns the loss of a batch of clips, with the loss and the IoU of each frame as metrics."""
    channels = shuffled_identities(context.keys, model.max_objects)
    results, mutable = ClipPass(model, settings, variables, batch, context, channels).run()
    has_objects = batch["object_count"] > 0
    metrics = {"objects": batch["object_count"].mean()}
    metrics["iou"] = Average.from_model_output(results.ious[settings.reference_frames :].mean(0), mask=has_objects)
    for time, (loss, iou) in enumerate(zip(results.losses, results.ious, strict=True)):
        metrics[f"loss_frame{time}"] = loss.mean()
        metrics[f"iou_frame{time}"] = Average.from_model_output(iou, mask=has_objects)
    outputs = {"logits": results.logits.swapaxes(0, 1), "features": results.features.swapaxes(0, 1)}
    return Loss(total_loss(settings, results, context.step), metrics, mutable, outputs=outputs)
