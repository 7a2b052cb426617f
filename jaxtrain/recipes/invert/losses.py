"""The loss that makes images resemble a classifier's training data."""

from dataclasses import asdict

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.recipes.invert import model
from jaxtrain.recipes.invert.features import logits_and_features
from jaxtrain.recipes.invert.settings import InversionSettings
from jaxtrain.recipes.invert.statistics import FeatureSums, Moments, sum_features
from jaxtrain.trees import Variables


def _safe_sqrt(x: Array) -> Array:
    """Returns the square root with a finite gradient at 0, so that a norm's gradient is 0 there, as in PyTorch."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), x)


def _l2_norms(x: Array) -> Array:
    """Returns the norms (N,) of an array (N, ...)."""
    return _safe_sqrt(jnp.square(x).reshape(len(x), -1).sum(1))


def statistics_distance(sums: FeatureSums, targets: Moments, std: bool = False) -> Array:
    """Returns |mean - target mean| + |variance - target variance|, averaged over the maps and the batch's groups.

    With `std`, standard deviations take the place of the variances.
    """
    in_batch = sums.counts > 0
    distances = []
    for name, (mean, variance) in sums.moments().items():
        target_mean, target_variance = targets[name]
        spread_error = _safe_sqrt(variance) - _safe_sqrt(target_variance) if std else variance - target_variance
        group_distances = _l2_norms(mean - target_mean) + _l2_norms(spread_error)
        distances.append((group_distances * in_batch).sum() / in_batch.sum())
    return jnp.mean(jnp.stack(distances)) if distances else jnp.float32(0)


def image_prior(images: Array) -> Array:
    """Returns a total-variation prior on images (B, H, W, 3), plus the norms of their channel means and deviations."""
    terms = (
        images[:, :, 1:] - images[:, :, :-1],
        images[:, 1:] - images[:, :-1],
        images[:, 1:, 1:] - images[:, :-1, :-1],
        images[:, 1:, :-1] - images[:, :-1, 1:],
        images.mean((1, 2)),
        _safe_sqrt(images.var((1, 2))),
    )
    return jnp.stack([_l2_norms(term) for term in terms]).sum(0).mean()


def inversion_loss(settings: InversionSettings, variables: Variables, batch: Batch, context: Context) -> Loss:
    labels = batch["target"]
    images, mutable = model.training_images(settings, variables, batch, context.axis)
    if jitter := settings.loss.jitter:
        shift = jax.random.randint(context.shared_key, (2,), -jitter, jitter)
        images = jnp.roll(images, shift, (1, 2))
    logits, maps = logits_and_features(settings, variables, images)
    sums = sum_features(settings, maps, labels)
    if context.axis:
        sums = lax.psum(sums, context.axis)
    terms = {
        "cross_entropy": optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(),
        "statistics": statistics_distance(sums, variables.get("targets", {}), settings.loss.std),
        "prior": image_prior(images),
    }
    metrics = {f"loss_{name}": term for name, term in terms.items()}
    metrics["accuracy"] = logits.argmax(-1) == labels
    weights = asdict(settings.loss.weights)
    total = jnp.stack([weights[name] * term for name, term in terms.items()]).sum()
    return Loss(total, metrics, mutable)
