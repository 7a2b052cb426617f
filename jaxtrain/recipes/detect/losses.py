"""The training loss, and the schedule of input sizes for multi-scale training."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.detect.assignment import assign_anchors
from jaxtrain.recipes.detect.boxes import Anchors, decode_boxes, generalised_iou, make_anchors
from jaxtrain.recipes.detect.model import FreeYolo, Outputs
from jaxtrain.trees import Variables


@dataclass(frozen=True)
class LossSettings:
    """The settings that the training loss depends on."""

    weights: tuple[tuple[str, float], ...]  # Each term's name and weight, in the order in which they are added.
    default_size: int  # The side of the input when the context has no phase.
    shared_bn: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(
            weights=tuple(config.loss.weights.items()),
            default_size=config.data.size,
            shared_bn=config.model.shared_bn,
        )


def input_size_at(config: ConfigDict, step: int) -> int:
    """Returns the side that a step's batch is resized to. This is the task's phase."""
    sizes = config.augment.sizes or [config.data.size]
    draw_number = step * config.accumulate // config.augment.size_every
    return int(sizes[_random_index(config.seed, draw_number, len(sizes))])


@lru_cache(4096)
def _random_index(seed: int, draw_number: int, count: int) -> int:
    return int(np.random.default_rng([seed, draw_number, count]).integers(count))


def resize_batch(images: Array, boxes: Array, side: int) -> tuple[Array, Array]:
    """Resizes square images (B, S, S, 3) and their boxes (B, G, 4) to the given side."""
    resized_images = bilinear(images.astype(jnp.float32), (side, side), aligned=False)
    return resized_images, boxes * (side / images.shape[1])


def detection_loss(
    model: FreeYolo, settings: LossSettings, variables: Variables, batch: Batch, context: Context
) -> Loss:
    """Returns the weighted sum of the objectness, class and box losses, at the input size of the step's phase."""
    side: Any = context.phase or settings.default_size
    images, boxes = resize_batch(batch["image"], batch["boxes"], side)
    if settings.shared_bn:
        model = model.clone(axis=context.axis)
    outputs, mutable = model.apply(variables, images, context.keys, mutable=["batch_stats"])
    terms = loss_terms(outputs, make_anchors((side, side)), boxes, batch["labels"], context.axis)
    total: Any = sum(weight * terms[f"loss_{name}"] for name, weight in settings.weights)
    return Loss(total, terms | {"size": side}, mutable)


def loss_terms(outputs: Outputs, anchors: Anchors, boxes: Array, labels: Array, axis: str | None = None) -> dict:
    """Returns the unweighted terms for ground-truth boxes (B, G, 4), whose labels (B, G) are -1 for padding.

    A term's mean over the devices of `axis` is its sum over all images, divided by the number of positive anchors.
    """
    box_index, matched_ious = assign_anchors(outputs, anchors, boxes, labels)
    is_positive = box_index >= 0
    positive_count = is_positive.sum()
    device_count = 1
    if axis:
        positive_count = lax.psum(positive_count, axis)
        device_count = lax.axis_size(axis)

    matched_labels = jnp.take_along_axis(labels, box_index, 1)
    class_targets = jax.nn.one_hot(matched_labels, outputs.classes.shape[-1]) * matched_ious[..., None]
    box_targets = jnp.take_along_axis(boxes, box_index[..., None], 1)
    per_anchor = {
        "loss_obj": optax.sigmoid_binary_cross_entropy(outputs.objectness[..., 0], is_positive),
        "loss_cls": is_positive[..., None] * optax.sigmoid_binary_cross_entropy(outputs.classes, class_targets),
        "loss_box": is_positive * (1 - generalised_iou(decode_boxes(outputs.offsets, anchors), box_targets)),
    }
    return {name: losses.sum() * device_count / jnp.maximum(positive_count, 1) for name, losses in per_anchor.items()}
