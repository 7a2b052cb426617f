"""The training loss, at the size that the step has drawn."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.nn.behaviour import evaluation_mode
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.detect.assignment import assign
from jaxtrain.recipes.detect.boxes import Anchors, anchors_of, decoded, generalised_iou
from jaxtrain.recipes.detect.model import Outputs, make_model
from jaxtrain.trees import Variables


def size_at(config: ConfigDict, step: int) -> int:
    """The task's phase: the side that the batch is resized to."""
    sizes = config.augment.sizes or [config.data.size]
    return int(sizes[_draw(config.seed, step * config.accumulate // config.augment.size_every, len(sizes))])


@lru_cache(4096)
def _draw(seed: int, number: int, choices: int) -> int:
    return int(np.random.default_rng([seed, number, choices]).integers(choices))


def resized(images: Array, boxes: Array, side: int) -> tuple[Array, Array]:
    """Square images (B, S, S, 3) with their boxes."""
    return bilinear(images.astype(jnp.float32), (side, side), aligned=False), boxes * (side / images.shape[1])


def detection_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    images, boxes = resized(batch["image"], batch["boxes"], context.phase or config.data.size)  # type: ignore[arg-type]
    model = make_model(config, context.axis if config.model.shared_bn else None)
    with evaluation_mode(config.optimizer.frozen):
        outputs, mutable = model.apply(variables, images, mutable=["batch_stats"])
    terms = loss_terms(outputs, anchors_of(images.shape[1:3]), boxes, batch["labels"], context.axis)
    total: Any = sum(weight * terms[f"loss_{name}"] for name, weight in config.loss.weights.items())
    return Loss(total, terms | {"size": images.shape[1]}, mutable)


def loss_terms(outputs: Outputs, anchors: Anchors, boxes: Array, labels: Array, axis: str | None = None) -> dict:
    """Unweighted. Their mean over the devices is their sum over all images, divided by all positive anchors."""
    box, overlap = assign(outputs, anchors, boxes, labels)
    positive = box >= 0
    positives, devices = (lax.psum(positive.sum(), axis), lax.axis_size(axis)) if axis else (positive.sum(), 1)
    targets = jax.nn.one_hot(jnp.take_along_axis(labels, box, 1), outputs.classes.shape[-1]) * overlap[..., None]
    true_boxes = jnp.take_along_axis(boxes, box[..., None], 1)
    terms = {
        "loss_obj": optax.sigmoid_binary_cross_entropy(outputs.objectness[..., 0], positive),
        "loss_cls": positive[..., None] * optax.sigmoid_binary_cross_entropy(outputs.classes, targets),
        "loss_box": positive * (1 - generalised_iou(decoded(outputs.offsets, anchors), true_boxes)),
    }
    return {name: values.sum() * devices / jnp.maximum(positives, 1) for name, values in terms.items()}
