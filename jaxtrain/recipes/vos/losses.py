"""The loss and the overlap of single frames.

Throughout, log-probabilities are (B, C, H, W) float32, labels are (B, H, W) with VOID where a pixel is ignored,
and results are (B,).
"""

import jax.numpy as jnp
from jax import Array

from jaxtrain.data.masks import VOID
from jaxtrain.nn.channels import channel_sum
from jaxtrain.nn.top_k import top_k_mean

_EPSILON = 1e-6


def _one_hot(labels: Array, channels: int) -> Array:
    return labels[:, None] == jnp.arange(channels)[:, None, None]


def hard_pixel_share(step: Array, ramp_steps: float, final_share: float) -> Array:
    """The share of pixels that count: all at first, falling to `final_share`."""
    progress = jnp.minimum(1, step / (ramp_steps + 1e-5))
    return final_share * progress + (1 - progress)


def bootstrapped_cross_entropy(log_probabilities: Array, labels: Array, share: Array) -> Array:
    """The mean over the hardest `share` of the pixels. Ignored pixels count as pixels of loss 0."""
    truth = _one_hot(labels, log_probabilities.shape[1])
    losses = -channel_sum(jnp.where(truth, log_probabilities, 0)).reshape(len(labels), -1)
    return top_k_mean(losses, jnp.maximum(1, jnp.floor(share * losses.shape[1])))


def soft_jaccard(log_probabilities: Array, labels: Array) -> Array:
    """One minus the soft overlap, averaged over the classes that occur in the labels, background included."""
    probabilities = jnp.exp(log_probabilities) * (labels != VOID)[:, None]
    truth = _one_hot(labels, log_probabilities.shape[1])
    shared, area = (probabilities * truth).sum((2, 3)), truth.sum((2, 3))
    losses = 1 - shared / (probabilities.sum((2, 3)) + area - shared + _EPSILON)
    return (losses * (area > 0)).sum(1) / jnp.maximum(1, (area > 0).sum(1))


def mean_iou(predicted: Array, labels: Array, object_counts: Array, max_objects: int) -> Array:
    """The overlap of predicted labels (B, H, W), averaged over each example's objects; 0 if it has none."""
    truth = _one_hot(labels, max_objects + 1)[:, 1:]
    found = _one_hot(jnp.where(labels == VOID, 0, predicted), max_objects + 1)[:, 1:]
    ious = ((found & truth).sum((2, 3)) + _EPSILON) / ((found | truth).sum((2, 3)) + _EPSILON)
    return (ious * (jnp.arange(max_objects) < object_counts[:, None])).sum(1) / jnp.maximum(1, object_counts)
