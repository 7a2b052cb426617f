"""The loss terms other than Monodepth2's. Statistics of the batch are taken over all devices of `axis`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.channels import argmax, softmax_summary
from jaxtrain.nn.resize import bilinear


def cross_entropy(logits: Sequence[Array], labels: Array, axis: str | None = None) -> Array:
    """Returns the cross-entropy over the labelled pixels (B, H, W), averaged over one or more logits (B, h, w, C)."""
    labelled_fraction = _global_mean(labels < logits[0].shape[-1], axis)
    per_output = jnp.stack([_cross_entropy_over_all_pixels(output, labels) for output in logits])
    return per_output.mean() / jnp.where(labelled_fraction > 0, labelled_fraction, 1)


def pseudo_labels(probabilities: Array) -> tuple[Array, Array]:
    """Returns each pixel's likeliest class and its probability, both (B, H, W), from probabilities (B, H, W, C).

    A pixel whose probabilities are all 0 gets the label C, which the losses ignore.
    """
    confidence = probabilities.max(-1)
    class_count = probabilities.shape[-1]
    labels = jnp.where(confidence > 0, argmax(jnp.moveaxis(probabilities, 3, 1)), class_count)
    return labels, confidence


def pseudo_label_loss(logits: Array, labels: Array, is_confident: Array, axis: str | None = None) -> Array:
    """Returns the cross-entropy over all pixels, scaled by the fraction of them (B, H, W) that are confident."""
    return _global_mean(is_confident, axis) * _cross_entropy_over_all_pixels(logits, labels)


def berhu(disparity: Array, target: Array, mask: Array, log: bool = False, axis: str | None = None) -> Array:
    """Returns the reverse Huber loss: L1 up to a fifth of the batch's largest error, and L2 above that."""
    difference = jnp.log1p(disparity) - jnp.log1p(target) if log else disparity - target
    error = jnp.abs(difference) * mask
    max_error = lax.stop_gradient(error).max()
    if axis:
        max_error = lax.pmax(max_error, axis)
    threshold = jnp.maximum(0.2 * max_error, 1e-12)
    return jnp.where(error <= threshold, error, (error**2 + threshold**2) / (2 * threshold)).mean()


def feature_distance(features: Array, target: Array, axis: str | None = None) -> Array:
    """Returns the L2 distance between two whole batches of feature maps."""
    squared_distance = ((features.astype(jnp.float32) - target) ** 2).sum()
    if axis:
        squared_distance = lax.psum(squared_distance, axis)
    return jnp.sqrt(squared_distance + 1e-12)


def _global_mean(values: Array, axis: str | None) -> Array:
    mean = values.mean(dtype=jnp.float32)
    return lax.pmean(mean, axis) if axis else mean


def _cross_entropy_over_all_pixels(logits: Array, labels: Array) -> Array:
    """Returns the mean cross-entropy of logits (B, h, w, C), resized to the labels. Ignored pixels count as 0."""
    logits = bilinear(jnp.moveaxis(logits, 3, 1), labels.shape[1:], aligned=True, axes=(2, 3))
    log_probabilities, _ = softmax_summary(logits, labels)
    return -log_probabilities.mean()
