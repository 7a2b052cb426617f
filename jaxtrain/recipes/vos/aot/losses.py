"""The segmentation losses and the intersection over union (IoU) of single frames.

Logits are float32 (B, C, H, W), labels are (B, H, W) with VOID where a pixel is ignored, and results are (B,).
"""

import jax.numpy as jnp
from jax import Array

from jaxtrain.data.masks import VOID
from jaxtrain.nn.channels import class_sums, softmax_summary
from jaxtrain.nn.top_k import top_k_mean

_EPSILON = 1e-6


def hard_pixel_fraction(step: Array, ramp_steps: float, final_fraction: float) -> Array:
    """Returns the fraction of the pixels in the cross-entropy, which falls linearly from 1 to `final_fraction`."""
    progress = jnp.minimum(1, step / (ramp_steps + 1e-5))
    return final_fraction * progress + (1 - progress)


def _class_areas(labels: Array, classes: int) -> Array:
    return class_sums(jnp.ones(labels.shape), labels, classes)


def cross_entropy_and_jaccard(logits: Array, labels: Array, hard_fraction: Array) -> tuple[Array, Array]:
    """Returns the bootstrapped cross-entropy and the soft Jaccard loss, which share one softmax.

    The cross-entropy is the mean over the hardest `hard_fraction` of the pixels, among which ignored ones have loss 0.
    The Jaccard loss is 1 - soft IoU, averaged over the classes that occur in the labels, background included.
    """
    classes = logits.shape[1]
    log_probabilities, predicted_areas = softmax_summary(logits, labels)
    pixel_losses = -log_probabilities.reshape(len(labels), -1)
    hard_pixel_count = jnp.maximum(1, jnp.floor(hard_fraction * pixel_losses.shape[1]))
    cross_entropy = top_k_mean(pixel_losses, hard_pixel_count)

    true_areas = _class_areas(labels, classes)
    intersections = class_sums(jnp.exp(log_probabilities), labels, classes)
    class_losses = 1 - intersections / (predicted_areas + true_areas - intersections + _EPSILON)
    is_present = true_areas > 0
    jaccard = (class_losses * is_present).sum(1) / jnp.maximum(1, is_present.sum(1))
    return cross_entropy, jaccard


def mean_iou(predicted: Array, labels: Array, object_counts: Array, max_objects: int) -> Array:
    """Returns the IoU of predicted labels (B, H, W), averaged over each example's objects, or 0 if it has none."""

    def object_areas(label_map: Array) -> Array:
        return _class_areas(label_map, max_objects + 1)[:, 1:]

    predicted_outside_void = jnp.where(labels == VOID, 0, predicted)
    correct = jnp.where(labels == predicted, labels, 0)
    true_areas = object_areas(labels)
    predicted_areas = object_areas(predicted_outside_void)
    intersections = object_areas(correct)
    ious = (intersections + _EPSILON) / (true_areas + predicted_areas - intersections + _EPSILON)
    is_present = jnp.arange(max_objects) < object_counts[:, None]
    return (ious * is_present).sum(1) / jnp.maximum(1, object_counts)
