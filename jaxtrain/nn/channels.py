"""Reductions over the few class channels of dense maps (B, C, H, W). A label of C or more belongs to no class.

On a CPU, XLA's reductions over so short an axis are several times slower than the formulations here, and its
per-class sums write out a copy of the map for every class.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax


def argmax(x: Array) -> Array:
    """Returns the index of the largest channel, uint8 (B, H, W). The first one wins a tie."""
    best, *planes = jnp.unstack(x, axis=1)
    index = jnp.zeros(best.shape, jnp.uint8)
    for channel, plane in enumerate(planes, 1):
        index = jnp.where(plane > best, channel, index)
        best = jnp.maximum(best, plane)
    return index


def _one_hot(labels: Array, classes: int) -> Array:
    return labels[:, None] == jnp.arange(classes)[:, None, None]


def class_sums(values: Array, labels: Array, classes: int) -> Array:
    """Returns the sum (B, classes) of the values (B, H, W) over the pixels of each class in the labels (B, H, W)."""

    def scatter_add_row(values: Array, labels: Array) -> Array:
        # Summing each row separately accumulates less rounding error than one long sum.
        return jnp.zeros(classes, values.dtype).at[labels].add(values, mode="drop")

    return lax.platform_dependent(
        cpu=lambda: jax.vmap(jax.vmap(scatter_add_row))(values, labels).sum(1),
        default=lambda: jnp.where(_one_hot(labels, classes), values[:, None], 0).sum((2, 3)),
    )


def _weighted_channel_sum(x: Array, weights: Array) -> Array:
    """Returns the sum (B, H, W) over the channels of x (B, C, H, W), with weights (B, C)."""
    two_rows = jnp.stack([weights, weights], 1)  # XLA would rewrite a product with one row into a slow reduction.
    return lax.platform_dependent(
        cpu=lambda: (two_rows @ lax.collapse(x, 2))[:, 0].reshape(x[:, 0].shape),
        default=lambda: (x * weights[:, :, None, None]).sum(1),
    )


@jax.custom_vjp
def softmax_summary(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Returns the log-probability (B, H, W) of each pixel's label, and each class's summed probability (B, C).

    A pixel of no class has log-probability 0 and is left out of the sums. The backward pass saves only one array of
    the logits' size.
    """
    outputs, _ = _softmax_summary_forward(logits, labels)
    return outputs


def _softmax_summary_forward(logits: Array, labels: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    planes = jnp.unstack(logits, axis=1)
    has_class = labels < logits.shape[1]
    max_logit = reduce(jnp.maximum, planes)
    log_sum_exp = max_logit + jnp.log(reduce(jnp.add, (jnp.exp(plane - max_logit) for plane in planes)))
    label_logit = reduce(jnp.add, (jnp.where(labels == label, plane, 0) for label, plane in enumerate(planes)))
    probabilities = jnp.where(has_class[:, None], jnp.exp(logits - log_sum_exp[:, None]), 0)
    log_probabilities = jnp.where(has_class, label_logit - log_sum_exp, 0)
    return (log_probabilities, probabilities.sum((2, 3))), (probabilities, labels)


def _softmax_summary_backward(residuals: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple[Array, None]:
    probabilities, labels = residuals
    pixel_cotangent, class_cotangent = cotangents
    through_normaliser = pixel_cotangent + _weighted_channel_sum(probabilities, class_cotangent)
    through_label = jnp.where(_one_hot(labels, probabilities.shape[1]), pixel_cotangent[:, None], 0)
    return through_label + probabilities * (class_cotangent[:, :, None, None] - through_normaliser[:, None]), None


softmax_summary.defvjp(_softmax_summary_forward, _softmax_summary_backward)
