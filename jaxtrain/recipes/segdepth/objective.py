"""One step's loss: a pass over the first stream and, with a mean teacher, up to three over the second."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.recipes.segdepth import losses, mixing
from jaxtrain.recipes.segdepth.model import Networks, Outputs, imagenet_features
from jaxtrain.recipes.segdepth.monodepth import losses_by_scale
from jaxtrain.trees import Variables

Terms = dict[str, Array]
# Each term's weight, if it is not the one of its own name.
_WEIGHTS = {"mono_unlabelled": "mono", "consistency_unmixed": "consistency"}


class Passes:
    """Runs the networks in training mode, and hands BatchNorm's statistics from each pass to the next."""

    def __init__(self, config: ConfigDict, variables: Variables, context: Context):
        self._config, self._context, self._params = config, context, variables["params"]
        self.mutable = {"batch_stats": variables["batch_stats"]}

    def __call__(self, purpose: str, images: Array, neighbours: Array | None = None) -> tuple[Outputs, Any]:
        apply: Any = partial(Networks(self._config, self._context.axis).apply, mutable=["batch_stats"])
        apply = jax.checkpoint(apply) if self._config.model.rematerialise else apply
        keys = self._context.drawing_for(purpose).keys
        results, self.mutable = apply({"params": self._params, **self.mutable}, images, keys, neighbours)
        return results


def network_inputs(sample: Batch) -> tuple[Array, Array | None]:
    return sample["image"] / 255, sample["neighbours"] / 255 if "neighbours" in sample else None


def mono_loss(config: ConfigDict, sample: Batch, outputs: Outputs, motions: Array, keys: Array | None) -> Array:
    pyramid, neighbours = [x / 255 for x in sample["pyramid"]], sample["plain_neighbours"] / 255
    return losses_by_scale(
        config.loss.mono, outputs.disparities, pyramid, neighbours, sample["camera"], motions, keys
    ).mean()


def direct_terms(
    config: ConfigDict, sample: Batch, outputs: Outputs, motions: Any, keys: Array | None, axis: str | None
) -> Terms:
    """Those that the sample has the data for."""
    terms = {}
    if "labels" in sample:
        terms["segmentation"] = losses.cross_entropy(outputs.logits, sample["labels"], axis)
    if motions is not None:
        terms["mono"] = mono_loss(config, sample, outputs, motions, keys)
    if "disparity" in sample:
        found, settings = outputs.disparities[0][..., 0], config.loss.berhu
        above = (jnp.arange(found.shape[1]) < int(settings.rows * found.shape[1]))[:, None]
        terms["pseudo_depth"] = losses.berhu(found, sample["disparity"] / 255, above, settings.log, axis)
    return terms


class Mix(NamedTuple):
    images: Array
    mask: Array
    labels: Array
    sure: Array
    disparity: Array | None


def teachers_labels(config: ConfigDict, teacher: Variables, sample: Batch, context: Context) -> tuple[Array, Array]:
    """With whether it is sure of each."""
    logits = Passes(config, teacher, context)("teacher", sample["image"] / 255)[0].logits[0]
    probabilities = jax.nn.softmax(lax.stop_gradient(logits))
    if config.mix.true_labels:
        truth = jax.nn.one_hot(sample["labels"], logits.shape[-1])
        probabilities = jnp.where(sample["is_labelled"][:, None, None, None], truth, probabilities)
    labels, top = losses.pseudo_labels(probabilities)
    return labels, top >= config.loss.confidence


def mix_of(
    config: ConfigDict, sample: Batch, labels: Array, sure: Array, online: Outputs | None, context: Context
) -> Mix:
    """Mixing the labels equals mixing the probabilities, since a mask is all or nothing."""
    settings, keys, disparity = config.mix, context.drawing_for("mask").keys, None
    mask = jnp.ones(labels.shape, bool)
    if settings.mask == "class":
        mask = mixing.class_mask(labels, len(config.data.classes), keys)
    elif settings.mask in mixing.BY_DEPTH:
        found = lax.stop_gradient(online.disparities[0][..., 0]) if online else None
        disparity = sample["disparity"] / 255 if found is None else mixing.stretched(found)
        mask = mixing.depth_mask(settings, disparity, keys, context.axis)
    images, labels, sure = (mixing.mixed(mask, x, context.axis) for x in (sample["image"] / 255, labels, sure))
    colours = context.drawing_for("colours")
    return Mix(mixing.disturbed(settings, images, colours.keys, colours.shared_key), mask, labels, sure, disparity)


def _second_stream(config: ConfigDict, student: Passes, sample: Batch, context: Context) -> Terms:
    assert context.ema is not None
    (labels, sure), terms, online = teachers_labels(config, context.ema, sample, context), {}, None
    if config.mix.online_depth:
        online, motions = student("unmixed", *network_inputs(sample))
        terms["mono_unlabelled"] = mono_loss(config, sample, online, motions, context.drawing_for("more ties").keys)
        if config.mix.unmixed_too:
            terms["consistency_unmixed"] = losses.pseudo_label_loss(online.logits[0], labels, sure, context.axis)
    mix = mix_of(config, sample, labels, sure, online, context)
    logits = student("mixed", mix.images)[0].logits[0]
    terms["consistency"] = losses.pseudo_label_loss(logits, mix.labels, mix.sure, context.axis)
    return terms | {"confident_share": mix.sure.mean()}


def training_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    student, sample, weights = Passes(config, variables, context), batch["first"], config.loss.weights.to_dict()
    outputs, motions = student("first", *network_inputs(sample))
    terms = direct_terms(config, sample, outputs, motions, context.drawing_for("ties").keys, context.axis)
    if weights["feature"]:
        original = imagenet_features(config, variables, sample["image"] / 255)
        terms["feature"] = losses.feature_distance(outputs.features, original, context.axis)
    if weights["consistency"]:
        terms |= _second_stream(config, student, batch["second"], context)
        weights["consistency"] *= context.step >= config.loss.consistency_from * config.steps
    total = jnp.stack([weights.get(_WEIGHTS.get(name, name), 0) * term for name, term in terms.items()]).sum()
    metrics = {name if name == "confident_share" else f"loss_{name}": term for name, term in terms.items()}
    return Loss(total, metrics, student.mutable)
