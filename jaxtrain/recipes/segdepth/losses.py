"""The terms other than the depth loss. What spans the batch spans all devices of `axis`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.channels import argmax, softmax_summary
from jaxtrain.nn.resize import bilinear


def _batch_mean(x: Array, axis: str | None) -> Array:
    return lax.pmean(x.mean(dtype=jnp.float32), axis) if axis else x.mean(dtype=jnp.float32)


def _surprise(logits: Array, labels: Array) -> Array:
    """Of (B, h, w, C): the mean over all the labels' pixels, of which those of no class count as 0."""
    logits = bilinear(jnp.moveaxis(logits, 3, 1), labels.shape[1:], aligned=True, axes=(2, 3))
    return -softmax_summary(logits, labels)[0].mean()


def cross_entropy(logits: Sequence[Array], labels: Array, axis: str | None = None) -> Array:
    """The mean over the pixels that have a class, and over the sets of logits."""
    counted = _batch_mean(labels < logits[0].shape[-1], axis)
    return jnp.stack([_surprise(x, labels) for x in logits]).mean() / jnp.where(counted > 0, counted, 1)


def pseudo_labels(probabilities: Array) -> tuple[Array, Array]:
    """(B, H, W, C) -> the likeliest class, or C where all are 0; and its probability."""
    top = probabilities.max(-1)
    return jnp.where(top > 0, argmax(jnp.moveaxis(probabilities, 3, 1)), probabilities.shape[-1]), top


def pseudo_label_loss(logits: Array, labels: Array, sure: Array, axis: str | None = None) -> Array:
    """Every pixel counts, by the share of those (B, H, W) that the teacher is `sure` of."""
    return _batch_mean(sure, axis) * _surprise(logits, labels)


def berhu(disparity: Array, stored: Array, mask: Array, log: bool = False, axis: str | None = None) -> Array:
    error = jnp.abs(jnp.log1p(disparity) - jnp.log1p(stored) if log else disparity - stored) * mask
    largest = lax.stop_gradient(error).max()
    knee = jnp.maximum(0.2 * (lax.pmax(largest, axis) if axis else largest), 1e-12)
    return jnp.where(error <= knee, error, (error**2 + knee**2) / (2 * knee)).mean()


def feature_distance(features: Array, original: Array, axis: str | None = None) -> Array:
    squares = ((features.astype(jnp.float32) - original) ** 2).sum()
    return jnp.sqrt((lax.psum(squares, axis) if axis else squares) + 1e-12)
