"""What makes images look like a classifier's training data."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Context, Loss
from jaxtrain.recipes.invert import model
from jaxtrain.recipes.invert.features import logits_and_features
from jaxtrain.recipes.invert.statistics import Moments, Sums, sums
from jaxtrain.trees import Variables


def _root(x: Array) -> Array:
    """With the gradient 0 at 0, as PyTorch's norms have."""
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), x)


def _norms(x: Array) -> Array:
    """(N, ...) -> (N,)."""
    return _root(jnp.square(x).reshape(len(x), -1).sum(1))


def statistics_distance(found: Sums, targets: Moments, std: bool = False) -> Array:
    """The distance of the means plus that of the spreads, averaged over the maps and the groups that are present."""
    present, distances = found.counts > 0, []
    for name, (mean, variance) in found.moments().items():
        spreads = _root(variance) - _root(targets[name][1]) if std else variance - targets[name][1]
        distances.append(((_norms(mean - targets[name][0]) + _norms(spreads)) * present).sum() / present.sum())
    return jnp.mean(jnp.stack(distances)) if distances else jnp.float32(0)


def image_prior(images: Array) -> Array:
    """Of (B, H, W, 3): the norms of the differences between neighbours, and of the channels' means and deviations."""
    differences = (
        images[:, :, 1:] - images[:, :, :-1],
        images[:, 1:] - images[:, :-1],
        images[:, 1:, 1:] - images[:, :-1, :-1],
        images[:, 1:, :-1] - images[:, :-1, 1:],
    )
    return jnp.stack([_norms(x) for x in (*differences, images.mean((1, 2)), _root(images.var((1, 2))))]).sum(0).mean()


def inversion_loss(config: ConfigDict, variables: Variables, batch: Batch, context: Context) -> Loss:
    settings, labels = config.loss, batch["target"]
    images, mutable = model.training_images(config, variables, batch, context.axis)
    if settings.jitter:
        images = jnp.roll(
            images, jax.random.randint(context.shared_key, (2,), -settings.jitter, settings.jitter), (1, 2)
        )
    logits, maps = logits_and_features(config, variables, images)
    found = sums(config, maps, labels)
    found = lax.psum(found, context.axis) if context.axis else found
    terms = {
        "cross_entropy": optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(),
        "statistics": statistics_distance(found, variables.get("targets", {}), settings.std),
        "prior": image_prior(images),
    }
    metrics = {f"loss_{name}": term for name, term in terms.items()} | {"accuracy": logits.argmax(-1) == labels}
    return Loss(jnp.stack([settings.weights[name] * term for name, term in terms.items()]).sum(), metrics, mutable)
