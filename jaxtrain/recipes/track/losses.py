"""The training loss. A term's mean over the devices is its sum over all images, divided by its number of targets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss, Terms
from jaxtrain.nn.extremes import select_maximum, select_minimum
from jaxtrain.recipes.track.heads import Outputs, decode_depth, gather_cells, head_weights
from jaxtrain.recipes.track.model import CenterTrack, ModelSettings
from jaxtrain.trees import Variables

_MIN_PROBABILITY = 1e-4
# The mask of the objects that are positives in each heatmap. History attention splits `hm` into the other two.
_HEATMAP_MASKS = {"hm": "mask", "hm_old": "hm_old_mask", "hm_new": "hm_new_mask"}


@dataclass(frozen=True)
class LossSettings:
    """The settings that the loss depends on."""

    head_weights: tuple[tuple[str, float], ...]
    stage_weights: tuple[
        tuple[str, float], ...
    ]  # Each stage's suffix in metric names and its weight, last stage first.
    rot_over_all_slots: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        stage_weights = {"": 1.0}
        if config.model.padnet.enabled:
            stage_weights["_inter"] = config.model.padnet.first_stage_weight
        return cls(
            head_weights=tuple(head_weights(config).items()),
            stage_weights=tuple(stage_weights.items()),
            rot_over_all_slots=config.loss.rot_over_all_slots,
        )


def describe_terms(model: ModelSettings, settings: LossSettings) -> Terms:
    """Returns what the engine's loss weighting needs to know about the terms."""
    return Terms([f"loss_{head}" for head in model.head_names], model.last_shared_kernel, dict(settings.stage_weights))


def tracking_loss(
    model: ModelSettings, settings: LossSettings, variables: Variables, batch: Batch, context: Context
) -> Loss:
    """Runs the network in training mode, and returns its loss with the new BatchNorm statistics."""
    network = CenterTrack(model, context.axis if model.shared_bn else None)
    stages, mutable = network.apply(variables, batch, mutable=["batch_stats"])
    return weighted_loss(settings, stages, batch, context.axis)._replace(mutable=mutable)


def weighted_loss(settings: LossSettings, stages: Sequence[Outputs], batch: Batch, axis: str | None = None) -> Loss:
    """Returns the weighted sum over all stages and heads, with the unweighted terms as metrics."""
    weights = dict(settings.head_weights)
    total = jnp.zeros(())
    metrics: dict[str, Any] = {}
    for (suffix, stage_weight), outputs in zip(settings.stage_weights, reversed(stages), strict=True):
        terms = loss_terms(outputs, batch, weights.keys(), settings.rot_over_all_slots, axis)
        stage_total = sum(weights[head] * term for head, term in terms.items())
        metrics |= {f"loss_{head}{suffix}": term for head, term in terms.items()}
        if len(stages) > 1:
            metrics[f"total{suffix}"] = stage_total
        total += stage_weight * stage_total
    return Loss(total, metrics)


def loss_terms(
    outputs: Outputs, batch: Batch, heads: Collection[str], rot_over_all_slots: bool = False, axis: str | None = None
) -> dict[str, Array]:
    """Returns the unweighted loss of each head."""
    predictions = outputs.at(batch["ind"])
    if "hp_offset" in heads:
        predictions["hp_offset"] = outputs.at(batch["hp_ind"])["hp_offset"]  # It is read at the joints' cells.
    terms = {}
    for head in heads:
        target_name = head.removesuffix("_sec")  # A secondary head has the targets of its primary one.
        if head == "hm":
            terms[head] = _object_heatmap_loss(outputs, batch, axis)
        elif head == "hm_hp":
            logits = outputs.heatmaps[head]
            terms[head] = _focal_loss(logits, batch[head], batch["hp_ind"], batch["joint"], batch["hm_hp_mask"], axis)
        elif target_name == "rot":
            terms[head] = _multibin_loss(predictions[head], batch, rot_over_all_slots, axis)
        else:
            terms[head] = _regression_loss(target_name, predictions[head], batch, axis)
    return terms


def _normaliser(mask: Array, axis: str | None, minimum: float = 1, epsilon: float = 0) -> Array:
    """Returns the mask's sum over all devices, divided by their number because the engine averages over them."""
    count = mask.sum()
    device_count = 1
    if axis:
        count = lax.psum(count, axis)
        device_count = lax.axis_size(axis)
    return (jnp.maximum(count, minimum) + epsilon) / device_count


def _object_heatmap_loss(outputs: Outputs, batch: Batch, axis: str | None) -> Array:
    losses = [
        _focal_loss(outputs.heatmaps[name], batch[name], batch["ind"], batch["cat"], batch[mask_name], axis)
        for name, mask_name in _HEATMAP_MASKS.items()
        if name in outputs.heatmaps
    ]
    return jnp.stack(losses).sum()


def _focal_loss(logits: Array, target: Array, cells: Array, channels: Array, mask: Array, axis: str | None) -> Array:
    """Returns CornerNet's penalty-reduced focal loss of a heatmap (B, H, W, C).

    The positives are listed by `cells`, `channels` and `mask`, each (B, K). A target of 1 does not make a positive,
    since ignored regions have that value too.
    """

    def clipped_sigmoid(x: Array) -> Array:
        return select_minimum(select_maximum(jax.nn.sigmoid(x), _MIN_PROBABILITY), 1 - _MIN_PROBABILITY)

    probabilities = clipped_sigmoid(logits)
    positive_logits = jnp.take_along_axis(gather_cells(logits, cells), channels[..., None], 2)[..., 0]
    positive_probabilities = clipped_sigmoid(positive_logits)
    negatives = (1 - target) ** 4 * probabilities**2 * jnp.log1p(-probabilities)
    positives = mask * (1 - positive_probabilities) ** 2 * jnp.log(positive_probabilities)
    return -(positives.sum() + negatives.sum()) / _normaliser(mask, axis)


def _regression_loss(name: str, predictions: Array, batch: Batch, axis: str | None) -> Array:
    """Returns the masked mean of the L1 error or, for nuScenes' attributes, of the binary cross-entropy."""
    target, mask = batch[name], batch[f"{name}_mask"]
    if name == "nuscenes_att":
        errors = optax.sigmoid_binary_cross_entropy(predictions, target)
    elif name == "dep":
        errors = abs(decode_depth(predictions) - target)
    else:
        errors = abs(predictions - target)
    return (mask * errors).sum() / _normaliser(mask, axis, minimum=0, epsilon=1e-4)


def _multibin_loss(predictions: Array, batch: Batch, over_all_slots: bool, axis: str | None) -> Array:
    """Returns the loss of the observation angle (B, K, 8).

    Each of the two bins adds a cross-entropy for whether the angle is in it, and a Huber loss on the sine and cosine of
    the residual if it is.
    """
    bins = predictions.reshape(*predictions.shape[:2], 2, 4)
    mask = batch["rot_mask"]
    classified = jnp.ones_like(mask) if over_all_slots else mask
    total = jnp.zeros(())
    for index in (0, 1):
        in_bin = batch["rotbin"][..., index]
        residuals = batch["rotres"][..., index]
        logits = mask[..., None] * bins[..., index, :2]
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, in_bin)
        sine_and_cosine = jnp.stack([jnp.sin(residuals), jnp.cos(residuals)], -1)
        errors = optax.huber_loss(bins[..., index, 2:], sine_and_cosine).sum(-1)
        classification_loss = (classified * cross_entropy).sum() / _normaliser(classified, axis)
        residual_loss = (in_bin * errors).sum() / _normaliser(in_bin, axis)
        total += classification_loss + residual_loss
    return total
