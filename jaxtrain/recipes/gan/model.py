"""The generator, the discriminator and its decoders as one Flax module, and a sampler of images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict
from PIL import Image

from jaxtrain.config.settings import settings_from
from jaxtrain.data.ragged import pad_batch
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.recipes.gan.data import PIL_MODES
from jaxtrain.recipes.gan.discriminator import Decoders, Discriminator, DiscriminatorOutput
from jaxtrain.recipes.gan.generator import Generator
from jaxtrain.trees import Variables


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` section, with the images' shape and the precision."""

    latent_size: int
    widest: int
    gate: str
    spatial_gates: bool
    attention: tuple[int, ...]
    attention_heads: int
    antialias: bool
    logit_side: int
    image_size: int
    channels: int
    precision: str

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        channels = Image.getmodebands(PIL_MODES[config.data.colours])
        return settings_from(
            cls, config.model, image_size=config.data.size, channels=channels, precision=config.precision
        )


class Gan(nn.Module):
    """All three networks under one set of variables. They compute in `dtype`, and return float32."""

    generator: Generator
    discriminator: Discriminator
    decoders: Decoders
    dtype: DTypeLike

    def generate(self, latents: Array) -> Array:
        return self.generator(latents.astype(self.dtype)).astype(jnp.float32)

    def discriminate(self, images: Array) -> DiscriminatorOutput:
        return self.discriminator(images.astype(self.dtype))

    def reconstruction_error(self, images: Array, maps: dict[int, Array], quadrant: Array) -> Array:
        return self.decoders(images, maps, quadrant)

    def __call__(self, latents: Array) -> Array:
        """Runs all three networks, so that `init` creates every parameter."""
        images = self.generate(latents)
        return self.reconstruction_error(images, self.discriminate(images).maps, jnp.int32(0))


def make_model(settings: ModelSettings, axis: str | None = None) -> Gan:
    """Builds the networks. The generator's BatchNorm is synchronised over the devices of `axis`."""
    generator = Generator(
        size=settings.image_size,
        channels=settings.channels,
        widest=settings.widest,
        attention=settings.attention,
        heads=settings.attention_heads,
        antialias=settings.antialias,
        gate=settings.gate,
        spatial_gates=settings.spatial_gates,
        axis=axis,
    )
    discriminator = Discriminator(
        widest=settings.widest,
        attention=settings.attention,
        heads=settings.attention_heads,
        antialias=settings.antialias,
        logit_side=settings.logit_side,
    )
    return Gan(generator, discriminator, Decoders(), compute_dtype(settings.precision))


def random_variables(settings: ModelSettings, key: Array) -> Variables:
    return dict(make_model(settings).init(key, jnp.zeros((1, settings.latent_size))))


class Sampler:
    """The compiled generator in inference mode, with fixed latents from `test.seed`."""

    def __init__(self, config: ConfigDict):
        self._batch_size = config.test.batch_size
        self._latent_size = config.model.latent_size
        self._seed = config.test.seed
        model = make_model(ModelSettings.from_config(config))
        self._generate = jax.jit(partial(model.apply, method=Gan.generate))

    def latents(self, count: int) -> np.ndarray:
        """Returns the first `count` of the fixed latents, as (count, L)."""
        return np.random.default_rng(self._seed).standard_normal((count, self._latent_size), np.float32)

    def sample(self, variables: Variables, count: int) -> Iterator[np.ndarray]:
        """Yields the uint8 images (H, W, C) of the first `count` fixed latents."""
        return self.generate(variables, self.latents(count))

    def generate(self, variables: Variables, latents: np.ndarray) -> Iterator[np.ndarray]:
        """Yields a uint8 image (H, W, C) for each of the latents (N, L)."""
        variables = jax.device_put(variables)
        for start in range(0, len(latents), self._batch_size):
            batch = latents[start : start + self._batch_size]
            images = self._generate(variables, pad_batch(batch, self._batch_size))
            yield from to_uint8(images)[: len(batch)]


def to_uint8(images: Array) -> np.ndarray:
    """Clips images to [0, 1] and rounds them to 8 bits. NaN becomes black."""
    return (np.nan_to_num(images).clip(0, 1) * 255).round().astype(np.uint8)
