"""Reductions over the few class channels of dense maps (B, C, H, W). A label of C or more belongs to no class.

XLA's CPU reductions over so short an axis are several times slower than these spellings, and its sums per class
write out a copy of the map for every class.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax


def argmax(x: Array) -> Array:
    """uint8 (B, H, W): the first of the largest channels."""
    best, *others = jnp.unstack(x, axis=1)
    index = jnp.zeros(best.shape, jnp.uint8)
    for channel, plane in enumerate(others, 1):
        index, best = jnp.where(plane > best, channel, index), jnp.maximum(best, plane)
    return index


def _one_hot(labels: Array, classes: int) -> Array:
    return labels[:, None] == jnp.arange(classes)[:, None, None]


def class_sums(values: Array, labels: Array, classes: int) -> Array:
    """(B, classes): the sum of the values (B, H, W) over each class's pixels."""

    def by_row(values: Array, labels: Array) -> Array:  # Short sums lose less to rounding.
        return jnp.zeros(classes, values.dtype).at[labels].add(values, mode="drop")

    return lax.platform_dependent(
        cpu=lambda: jax.vmap(jax.vmap(by_row))(values, labels).sum(1),
        default=lambda: jnp.where(_one_hot(labels, classes), values[:, None], 0).sum((2, 3)),
    )


def _weighted_sum(x: Array, weights: Array) -> Array:
    """With weights (B, C), to (B, H, W)."""
    rows = jnp.stack([weights, weights], 1)  # One row would be rewritten into a reduction.
    return lax.platform_dependent(
        cpu=lambda: (rows @ lax.collapse(x, 2))[:, 0].reshape(x[:, 0].shape),
        default=lambda: (x * weights[:, :, None, None]).sum(1),
    )


@jax.custom_vjp
def softmax_summary(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The log-probability of each pixel's label (B, H, W), and each class's total probability (B, C).

    Pixels of no class give 0 and count for nothing. The derivative keeps one array of the logits' size.
    """
    return _summary(logits, labels)[0]


def _summary(logits: Array, labels: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    planes, counted = jnp.unstack(logits, axis=1), labels < logits.shape[1]
    peak = reduce(jnp.maximum, planes)
    normaliser = peak + jnp.log(reduce(jnp.add, (jnp.exp(plane - peak) for plane in planes)))
    chosen = reduce(jnp.add, (jnp.where(labels == label, plane, 0) for label, plane in enumerate(planes)))
    probabilities = jnp.where(counted[:, None], jnp.exp(logits - normaliser[:, None]), 0)
    return (jnp.where(counted, chosen - normaliser, 0), probabilities.sum((2, 3))), (probabilities, labels)


def _summary_gradient(saved: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple[Array, None]:
    (probabilities, labels), (of_pixels, of_classes) = saved, cotangents
    common = of_pixels + _weighted_sum(probabilities, of_classes)
    own = jnp.where(_one_hot(labels, probabilities.shape[1]), of_pixels[:, None], 0)
    return own + probabilities * (of_classes[:, :, None, None] - common[:, None]), None


softmax_summary.defvjp(_summary, _summary_gradient)
