"""The loss and the overlap of single frames.

Throughout, logits are (B, C, H, W) float32, labels are (B, H, W) with VOID where a pixel is ignored, and results are
(B,).
"""

import jax.numpy as jnp
from jax import Array

from jaxtrain.data.masks import VOID
from jaxtrain.nn.channels import class_sums, softmax_summary
from jaxtrain.nn.top_k import top_k_mean

_EPSILON = 1e-6


def hard_pixel_share(step: Array, ramp_steps: float, final_share: float) -> Array:
    """The share of pixels that count: all at first, falling to `final_share`."""
    progress = jnp.minimum(1, step / (ramp_steps + 1e-5))
    return final_share * progress + (1 - progress)


def _areas(labels: Array, classes: int) -> Array:
    return class_sums(jnp.ones(labels.shape), labels, classes)


def cross_entropy_and_jaccard(logits: Array, labels: Array, share: Array) -> tuple[Array, Array]:
    """Both losses from one softmax.

    The cross-entropy is the mean over the hardest `share` of the pixels; ignored ones count as pixels of loss 0.
    The other is one minus the soft overlap, averaged over the classes that occur in the labels, background included.
    """
    log_probabilities, predicted_areas = softmax_summary(logits, labels)
    pixel_losses = -log_probabilities.reshape(len(labels), -1)
    cross_entropy = top_k_mean(pixel_losses, jnp.maximum(1, jnp.floor(share * pixel_losses.shape[1])))

    areas, shared = _areas(labels, logits.shape[1]), class_sums(jnp.exp(log_probabilities), labels, logits.shape[1])
    misses = 1 - shared / (predicted_areas + areas - shared + _EPSILON)
    return cross_entropy, (misses * (areas > 0)).sum(1) / jnp.maximum(1, (areas > 0).sum(1))


def mean_iou(predicted: Array, labels: Array, object_counts: Array, max_objects: int) -> Array:
    """The overlap of predicted labels (B, H, W), averaged over each example's objects; 0 if it has none."""
    maps = labels, jnp.where(labels == VOID, 0, predicted), jnp.where(labels == predicted, labels, 0)
    true, found, shared = (_areas(x, max_objects + 1)[:, 1:] for x in maps)
    ious = (shared + _EPSILON) / (true + found - shared + _EPSILON)
    return (ious * (jnp.arange(max_objects) < object_counts[:, None])).sum(1) / jnp.maximum(1, object_counts)
