"""The training loss of one step.

The student makes one forward pass on the first stream. With a mean teacher, the second stream gets up to three more:
the teacher's, the student's on the unmixed images, and the student's on the mixed ones.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.sweep import swept
from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.recipes.segdepth import losses, mixing
from jaxtrain.recipes.segdepth.augment import augment_mixed_images
from jaxtrain.recipes.segdepth.mixing import MixSettings
from jaxtrain.recipes.segdepth.model import ModelSettings, Outputs, SegDepthNet, imagenet_features
from jaxtrain.recipes.segdepth.monodepth import MonodepthSettings, losses_by_scale
from jaxtrain.trees import Variables

Terms = dict[str, Array]
_CONFIDENT_SHARE = "confident_share"  # It is reported with the terms, but is no part of the loss.


@dataclass(frozen=True)
class LossWeights:
    """The config's `loss.weights` section."""

    segmentation: float
    mono: float
    feature: float
    pseudo_depth: float
    consistency: float


@dataclass(frozen=True)
class BerhuSettings:
    """The config's `loss.berhu` section."""

    log: bool
    rows: float


@dataclass(frozen=True)
class LossSettings:
    """The config's `loss` section, and the other settings that the loss depends on."""

    weights: LossWeights
    mono: MonodepthSettings
    berhu: BerhuSettings
    confidence: float
    consistency_from: float
    model: ModelSettings
    mix: MixSettings
    steps: int
    rematerialise: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return settings_from(
            cls,
            config.loss,
            model=ModelSettings.from_config(config),
            mix=settings_from(MixSettings, config.mix),
            steps=config.steps,
            rematerialise=config.model.rematerialise,
        )


class PseudoLabels(NamedTuple):
    labels: Array  # (B, H, W)
    is_confident: Array  # (B, H, W): whether the label's probability reaches `loss.confidence`.


class MixedBatch(NamedTuple):
    images: Array  # (B, H, W, 3) in [0, 1], after colour jitter and blur.
    targets: PseudoLabels
    mask: Array  # (B, H, W)
    disparity: Array | None  # (B, H, W): what the mask was made from, if it depends on depth.


class _TrainingModel:
    """Runs the model in training mode, and hands BatchNorm's running statistics from each pass to the next."""

    def __init__(self, settings: LossSettings, variables: Variables, context: Context):
        self._settings = settings
        self._context = context
        self._params = variables["params"]
        self.mutable = {"batch_stats": variables["batch_stats"]}

    def __call__(self, pass_name: str, images: Array, neighbours: Array | None = None) -> tuple[Outputs, Any]:
        """Returns the outputs and the poses. The pass's name seeds its dropout, so renaming one changes results."""
        apply: Any = partial(SegDepthNet(self._settings.model, self._context.axis).apply, mutable=["batch_stats"])
        if self._settings.rematerialise:
            apply = jax.checkpoint(apply)
        dropout_keys = self._context.drawing_for(pass_name).keys
        results, self.mutable = apply({"params": self._params, **self.mutable}, images, dropout_keys, neighbours)
        return results


def training_loss(settings: LossSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    student = _TrainingModel(settings, variables, context)
    samples = batch["first"]
    outputs, poses = student("first", *network_inputs(samples))
    terms = sample_terms(settings, samples, outputs, poses, context.drawing_for("ties").keys, context.axis)
    if settings.weights.feature:
        target_features = imagenet_features(settings.model, variables, samples["image"] / 255)
        terms["feature"] = losses.feature_distance(outputs.features, target_features, context.axis)
    if settings.weights.consistency:
        terms |= _second_stream_terms(settings, student, batch["second"], context)

    weights = _term_weights(settings, context.step)
    total = jnp.stack([weights[name] * term for name, term in terms.items()]).sum()
    metrics = {name if name == _CONFIDENT_SHARE else f"loss_{name}": term for name, term in terms.items()}
    return Loss(total, metrics, student.mutable)


def network_inputs(samples: Batch) -> tuple[Array, Array | None]:
    """Returns the images and, if the samples have them, their neighbours, scaled to [0, 1]."""
    images = samples["image"] / 255
    neighbours = samples["neighbours"] / 255 if "neighbours" in samples else None
    return images, neighbours


def sample_terms(
    settings: LossSettings,
    samples: Batch,
    outputs: Outputs,
    poses: Array | None,
    noise_keys: Array | None,
    axis: str | None,
) -> Terms:
    """Returns each term whose target the samples hold: their labels, their neighbours or their stored disparity."""
    terms = {}
    if "labels" in samples:
        terms["segmentation"] = losses.cross_entropy(outputs.logits, samples["labels"], axis)
    if poses is not None:
        terms["mono"] = _monodepth_loss(settings.mono, samples, outputs, poses, noise_keys)
    if "disparity" in samples:
        disparity = outputs.finest_disparity()
        height = disparity.shape[1]
        row_mask = (jnp.arange(height) < int(settings.berhu.rows * height))[:, None]
        terms["pseudo_depth"] = losses.berhu(disparity, samples["disparity"] / 255, row_mask, settings.berhu.log, axis)
    return terms


def teacher_pseudo_labels(settings: LossSettings, teacher: Variables, samples: Batch, context: Context) -> PseudoLabels:
    """Returns the teacher's labels or, with `mix.true_labels`, the true ones of the images that have them."""
    # As in the original, the teacher runs in training mode, with dropout and the batch's statistics.
    outputs, _ = _TrainingModel(settings, teacher, context)("teacher", samples["image"] / 255)
    probabilities = jax.nn.softmax(lax.stop_gradient(outputs.logits[0]))
    if settings.mix.true_labels:
        one_hot_labels = jax.nn.one_hot(samples["labels"], settings.model.class_count)
        probabilities = jnp.where(samples["is_labelled"][:, None, None, None], one_hot_labels, probabilities)
    labels, confidence = losses.pseudo_labels(probabilities)
    return PseudoLabels(labels, confidence >= settings.confidence)


def mix_batch(
    settings: LossSettings, samples: Batch, targets: PseudoLabels, student_outputs: Outputs | None, context: Context
) -> MixedBatch:
    """Mixes each image and its pseudo-labels with the next one's, and augments the mixed images.

    A depth mask uses the disparity in `student_outputs` or, without them, the stored one.
    """
    mix = settings.mix
    mask_keys = context.drawing_for("mask").keys
    mask = jnp.ones(targets.labels.shape, bool)
    disparity = None
    if mix.mask == "class":
        mask = mixing.class_mask(targets.labels, settings.model.class_count, mask_keys)
    elif mix.mask in mixing.DEPTH_MASKS:
        if student_outputs is None:
            disparity = samples["disparity"] / 255
        else:
            disparity = mixing.normalise_disparity(lax.stop_gradient(student_outputs.finest_disparity()))
        mask = mixing.depth_mask(mix, disparity, mask_keys, context.axis)

    images = mixing.mix_with_next(mask, samples["image"] / 255, context.axis)
    # The mask is binary, so mixing the labels gives the same as mixing the probabilities and then taking the argmax.
    labels = mixing.mix_with_next(mask, targets.labels, context.axis)
    is_confident = mixing.mix_with_next(mask, targets.is_confident, context.axis)
    colour_context = context.drawing_for("colours")
    images = augment_mixed_images(mix, images, colour_context.keys, colour_context.shared_key)
    return MixedBatch(images, PseudoLabels(labels, is_confident), mask, disparity)


def _second_stream_terms(settings: LossSettings, student: _TrainingModel, samples: Batch, context: Context) -> Terms:
    assert context.ema is not None
    targets = teacher_pseudo_labels(settings, context.ema, samples, context)
    terms = {}
    unmixed_outputs = None
    if settings.mix.online_depth:
        unmixed_outputs, poses = student("unmixed", *network_inputs(samples))
        noise_keys = context.drawing_for("more ties").keys
        terms["mono_unlabelled"] = _monodepth_loss(settings.mono, samples, unmixed_outputs, poses, noise_keys)
        if settings.mix.unmixed_too:
            terms["consistency_unmixed"] = _consistency_loss(unmixed_outputs, targets, context.axis)

    mixed = mix_batch(settings, samples, targets, unmixed_outputs, context)
    mixed_outputs, _ = student("mixed", mixed.images)
    terms["consistency"] = _consistency_loss(mixed_outputs, mixed.targets, context.axis)
    terms[_CONFIDENT_SHARE] = mixed.targets.is_confident.mean()
    return terms


def _consistency_loss(outputs: Outputs, targets: PseudoLabels, axis: str | None) -> Array:
    return losses.pseudo_label_loss(outputs.logits[0], targets.labels, targets.is_confident, axis)


def _monodepth_loss(
    settings: MonodepthSettings, samples: Batch, outputs: Outputs, poses: Array, noise_keys: Array | None
) -> Array:
    pyramid = [images / 255 for images in samples["pyramid"]]
    neighbours = samples["plain_neighbours"] / 255
    by_scale = losses_by_scale(settings, outputs.disparities, pyramid, neighbours, samples["camera"], poses, noise_keys)
    return by_scale.mean()


def _term_weights(settings: LossSettings, step: Array) -> dict[str, Array | float]:
    """Returns every term's weight at a step. The pseudo-label terms have 0 until `loss.consistency_from`."""
    weights = settings.weights
    consistency: Array | float = 0.0
    if weights.consistency:
        has_started = step >= swept(settings.consistency_from * settings.steps)
        consistency = weights.consistency * has_started
    return {
        "segmentation": weights.segmentation,
        "mono": weights.mono,
        "mono_unlabelled": weights.mono,
        "feature": weights.feature,
        "pseudo_depth": weights.pseudo_depth,
        "consistency": consistency,
        "consistency_unmixed": consistency,
        _CONFIDENT_SHARE: 0,
    }
