"""The mean and variance of each feature channel, for G groups of examples: one group in all, or one for each class."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.errors import UsageError
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.recipes.invert.features import FeatureMaps, logits_and_features
from jaxtrain.recipes.invert.settings import InversionSettings
from jaxtrain.trees import Variables

Moments = dict[str, Array]  # For each feature map, its means and biased variances, stacked to (2, G, C).


class FeatureSums(NamedTuple):
    """Sufficient statistics of feature maps, which add up over batches and devices."""

    counts: Any  # (G,): the number of examples.
    powers: dict[str, Any]  # For each map (2, G, C): the spatial means of x and of x^2, summed over the examples.

    def moments(self) -> Moments:
        means = {name: sums / self.counts.clip(1)[:, None] for name, sums in self.powers.items()}
        return {name: jnp.stack([mean, (square - mean**2).clip(0)]) for name, (mean, square) in means.items()}


def sum_features(settings: InversionSettings, maps: FeatureMaps, labels: Array) -> FeatureSums:
    """Sums a batch's feature maps within each group. The labels (B,) matter only with `loss.by_class`."""
    if settings.loss.by_class:
        membership = jax.nn.one_hot(labels, settings.class_count).T  # (G, B)
    else:
        membership = jax.nn.one_hot(jnp.zeros_like(labels), 1).T

    def sum_powers(feature_map: Array) -> Array:
        x = feature_map.reshape(len(feature_map), -1, feature_map.shape[-1]).astype(jnp.float32)
        return jnp.matmul(membership, jnp.stack([x.mean(1), (x * x).mean(1)]), precision=lax.Precision.HIGHEST)

    return FeatureSums(membership.sum(1), {name: sum_powers(feature_map) for name, feature_map in maps.items()})


def measure_batch(settings: InversionSettings, variables: Variables, images: Array, labels: Array) -> FeatureSums:
    """Returns the feature sums of RGB uint8 images (B, H, W, 3)."""
    _, maps = logits_and_features(settings, variables, imagenet_normalise(images))
    return sum_features(settings, maps, labels)


def measure_targets(config: ConfigDict, variables: Variables) -> Variables:
    """Returns the variables with `targets` set to the moments of the whole training set, without augmentation."""
    images = LabelledImages.of_split(config.data, config.data.train_split)
    batch_size = config.test.batch_size
    if "centre" in variables["constants"]:
        mean_image = sum(batch["image"].sum(0, float) for batch in images.batches(batch_size)) / len(images)
        constants = variables["constants"] | {"centre": imagenet_normalise(jnp.asarray(mean_image))}
        variables = variables | {"constants": constants}

    measure = jax.jit(partial(measure_batch, InversionSettings.from_config(config)))
    total = None
    for batch in images.batches(batch_size):
        sums = measure(variables, batch["image"], batch["target"])
        sums = jax.tree.map(partial(np.asarray, dtype=np.float64), sums)
        total = sums if total is None else jax.tree.map(np.add, total, sums)
    assert total is not None
    if not total.counts.all():
        empty_class = config.data.classes[total.counts.argmin()]
        raise UsageError(f"loss.by_class needs every class, and {empty_class!r} has no image.")
    return variables | {"targets": total.moments()}
