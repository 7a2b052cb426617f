"""A whole model family of your own: each pixel takes the object whose mean embedding in its prompt is nearest.

jaxtrain --config=vos --config.model.family=own_family.py:make_family
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from ml_collections import ConfigDict

import jaxtrain

MODEL = nn.Sequential([lambda images: images / 128 - 1, nn.Conv(16, (3, 3)), nn.relu, nn.Conv(8, (3, 3))])
CHANNELS = 101  # The background, and the most objects that a video may have.


@jax.jit
def mean_embeddings(variables: jaxtrain.Variables, frame: Array, labels: Array) -> tuple[Array, Array]:
    """Returns each label's mean embedding (C, D) in a frame, and whether it occurs (C,)."""
    shares = jax.nn.one_hot(labels, CHANNELS)
    areas = shares.sum((0, 1))
    return jnp.einsum("hwc,hwd->cd", shares, MODEL.apply(variables, frame)) / areas.clip(1)[:, None], areas > 0


@jax.jit
def logits(variables: jaxtrain.Variables, frames: Array, means: Array, occurs: Array) -> Array:
    """Returns (..., H, W, C) for frames (..., H, W, 3)."""
    return jnp.where(occurs, 2 * jnp.asarray(MODEL.apply(variables, frames)) @ means.T - (means**2).sum(1), -1e4)


def loss(variables: jaxtrain.Variables, batch: jaxtrain.Batch, context: jaxtrain.Context) -> jaxtrain.Loss:
    def clip_loss(frames: Array, labels: Array) -> Array:
        means, occurs = mean_embeddings(variables, frames[0], labels[0])
        targets = jax.nn.one_hot(labels[1:], CHANNELS) * occurs  # Void, which is 255, gets no target.
        return optax.softmax_cross_entropy(logits(variables, frames[1:], means, occurs), targets).mean()

    return jaxtrain.Loss(jax.vmap(clip_loss)(batch["frames"], batch["labels"]).mean())


class NearestMean:
    """A `jaxtrain.VideoTracker`."""

    def __init__(self, variables: jaxtrain.Variables, setup: jaxtrain.VideoSetup):
        self.variables, self.size = variables, setup.output_size
        self.means, self.occurs = jnp.zeros((CHANNELS, 8)), jnp.zeros(CHANNELS, bool)

    def track(self, frame: np.ndarray, prompts: jaxtrain.FramePrompts | None) -> Array:
        if prompts:
            means, occurs = mean_embeddings(self.variables, frame, prompts.mask)
            self.means, self.occurs = jnp.where(occurs[:, None], means, self.means), self.occurs | occurs
        self.logits = logits(self.variables, frame, self.means, self.occurs)
        return jax.image.resize(self.logits.argmax(-1), self.size, "nearest")

    def probabilities(self) -> Array:
        return jnp.moveaxis(jax.image.resize(nn.softmax(self.logits), (*self.size, CHANNELS), "nearest"), -1, 0)


def make_family(config: ConfigDict) -> jaxtrain.Family:
    return jaxtrain.Family(
        init=lambda key: dict(MODEL.init(key, jnp.zeros((8, 8, 3)))),
        objectives={"segment": jaxtrain.make_objective(config, loss)},
        start_video=NearestMean,
    )
