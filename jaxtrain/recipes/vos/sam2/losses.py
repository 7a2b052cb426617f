"""The loss of one decoder round, for each of O objects."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxtrain.recipes.vos.sam2.model import take_each

_FOCAL_ALPHA = 0.25


class LossTerms(NamedTuple):
    """Unweighted, and each (O,)."""

    focal: Array
    dice: Array
    iou: Array
    presence: Array
    # The focal loss of a visible object that was scored absent. It is huge and has no gradient, so it is kept apart.
    missed: Array


class Candidates(NamedTuple):
    logits: Array  # (O, K, S, S)
    ious: Array  # (O, K): the predicted ones.
    competing: Array  # Boolean (O, K).
    score: Array  # (O,)


def round_loss(candidates: Candidates, truth: Array, labelled: Array, focal_per_dice: float) -> LossTerms:
    """Compares the candidates with the boolean truth (O, S, S), over the pixels that are `labelled` and not void.

    Focal and dice loss count only for the candidate with the least `focal_per_dice` * focal + dice.
    """
    logits, competing = candidates.logits, candidates.competing
    truth, labelled = truth[:, None], labelled[:, None]

    def pixel_sum(values: Array) -> Array:
        return jnp.where(labelled, values, 0).sum((2, 3), jnp.float32)

    probabilities, target = jax.nn.sigmoid(logits), truth.astype(jnp.float32)
    error = jnp.where(truth, 1 - probabilities, probabilities)
    cross_entropy = jax.nn.softplus(jnp.where(truth, -logits, logits))
    focal = pixel_sum(jnp.where(truth, _FOCAL_ALPHA, 1 - _FOCAL_ALPHA) * error**2 * cross_entropy)
    focal /= jnp.maximum(labelled.sum((2, 3)), 1)
    dice = 1 - (2 * pixel_sum(probabilities * target) + 1) / (pixel_sum(probabilities) + pixel_sum(target) + 1)
    best = jnp.where(competing, focal_per_dice * focal + dice, jnp.inf).argmin(1)

    true_ious = pixel_sum((logits > 0) & truth) / jnp.maximum(pixel_sum((logits > 0) | truth), 1)
    iou = jnp.where(competing, jnp.abs(candidates.ious - true_ious), 0).sum(1) / competing.sum(1)

    is_visible, is_found = truth.any((1, 2, 3)), candidates.score > 0
    best_focal = take_each(focal, best)
    return LossTerms(
        focal=jnp.where(is_visible & is_found, best_focal, 0),
        dice=jnp.where(is_visible, take_each(dice, best), 0),
        iou=jnp.where(is_visible, iou, 0),
        presence=optax.sigmoid_binary_cross_entropy(candidates.score, is_visible.astype(jnp.float32)),
        missed=jnp.where(is_visible & ~is_found, best_focal, 0),
    )
