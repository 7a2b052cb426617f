"""Each channel's mean and variance, over all examples or class by class."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.errors import UsageError
from jaxtrain.nn.imagenet import normalised
from jaxtrain.recipes.invert.features import Maps, logits_and_features
from jaxtrain.trees import Variables

Moments = dict[str, Array]  # Per map (2, groups, C): means and biased variances.


class Sums(NamedTuple):
    """What adds up over batches and devices."""

    counts: Any  # (groups,)
    powers: dict[str, Any]  # Per map (2, groups, C): the examples' means of x and of x squared, summed.

    def moments(self) -> Moments:
        means = {name: sums / self.counts.clip(1)[:, None] for name, sums in self.powers.items()}
        return {name: jnp.stack([mean, (square - mean**2).clip(0)]) for name, (mean, square) in means.items()}


def sums(config: ConfigDict, maps: Maps, labels: Array) -> Sums:
    by_class = config.loss.by_class
    members = jax.nn.one_hot(labels * by_class, len(config.data.classes) if by_class else 1).T

    def powers(x: Array) -> Array:
        x = x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)
        return jnp.matmul(members, jnp.stack([x.mean(1), (x * x).mean(1)]), precision=lax.Precision.HIGHEST)

    return Sums(members.sum(1), {name: powers(x) for name, x in maps.items()})


def batch_sums(config: ConfigDict, variables: Variables, images: Array, labels: Array) -> Sums:
    """images: RGB uint8 (B, H, W, 3)."""
    return sums(config, logits_and_features(config, variables, normalised(images))[1], labels)


def with_measured_targets(config: ConfigDict, variables: Variables) -> Variables:
    """The variables with the moments of the whole training set, without augmentation."""
    images, size = LabelledImages.of_split(config.data, config.data.train_split), config.test.batch_size
    if "centre" in variables["constants"]:
        centre = sum(batch["image"].sum(0, float) for batch in images.batches(size)) / len(images)
        variables = variables | {"constants": variables["constants"] | {"centre": normalised(jnp.asarray(centre))}}
    measure, total = jax.jit(partial(batch_sums, config)), None
    for batch in images.batches(size):
        part = jax.tree.map(lambda x: np.asarray(x, float), measure(variables, batch["image"], batch["target"]))
        total = part if total is None else jax.tree.map(np.add, total, part)
    assert total is not None
    if not total.counts.all():
        raise UsageError(
            f"loss.by_class needs every class, and {config.data.classes[total.counts.argmin()]!r} has no image."
        )
    return variables | {"targets": total.moments()}
