"""The networks of a config, as one set of variables."""

from collections.abc import Iterator
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.data.ragged import filled
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.recipes.gan.data import MODES
from jaxtrain.recipes.gan.discriminator import Decoders, Discriminator, Verdict
from jaxtrain.recipes.gan.generator import Generator
from jaxtrain.trees import Variables


class Gan(nn.Module):
    generator: Generator
    discriminator: Discriminator
    decoders: Decoders
    dtype: DTypeLike

    def generate(self, latents: Array) -> Array:
        return self.generator(latents.astype(self.dtype)).astype(jnp.float32)

    def judge(self, images: Array) -> Verdict:
        return self.discriminator(images.astype(self.dtype))

    def reconstruction_error(self, images: Array, maps: dict[int, Array], quadrant: Array) -> Array:
        return self.decoders(images, maps, quadrant)

    def __call__(self, latents: Array) -> Array:
        """Uses every parameter."""
        images = self.generate(latents)
        return self.reconstruction_error(images, self.judge(images).maps, jnp.int32(0))


def make_model(config: ConfigDict, axis: str | None = None) -> Gan:
    model, channels = config.model, len(MODES[config.data.colours])
    shared = model.widest, tuple(model.attention), model.attention_heads, model.antialias
    generator = Generator(config.data.size, channels, *shared, model.gate, model.spatial_gates, axis)
    return Gan(generator, Discriminator(*shared, model.logit_side), Decoders(), compute_dtype(config.precision))


def random_variables(config: ConfigDict, key: Array) -> Variables:
    return dict(make_model(config).init(key, jnp.zeros((1, config.model.latent_size))))


class Sampler:
    """The generator with its running BatchNorm statistics."""

    def __init__(self, config: ConfigDict):
        self._size, self._latent_size, self._seed = config.test.batch_size, config.model.latent_size, config.test.seed
        self._generate = jax.jit(partial(make_model(config).apply, method=Gan.generate))

    def latents(self, count: int) -> np.ndarray:
        """(count, L). The first ones are the same whatever the count."""
        return np.random.default_rng(self._seed).standard_normal((count, self._latent_size), np.float32)

    def __call__(self, variables: Variables, latents: np.ndarray) -> Iterator[np.ndarray]:
        """An image, uint8 (H, W, C), for each latent."""
        variables = jax.device_put(variables)
        for first in range(0, len(latents), self._size):
            part = latents[first : first + self._size]
            images = self._generate(variables, filled(part, self._size))
            yield from as_pixels(images)[: len(part)]


def as_pixels(images: Array) -> np.ndarray:
    return (np.nan_to_num(images).clip(0, 1) * 255).round().astype(np.uint8)
