"""What is optimised: the images themselves, or a network that undoes a fixed distortion of real images."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.engine.task import Batch
from jaxtrain.nn.activations import relu
from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.recipes.invert.settings import InversionSettings
from jaxtrain.trees import Variables


def _identity_kernel(key: Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
    """Returns the kernel (k, k, C, C) of a convolution that changes nothing. It has an initialiser's signature."""
    return jnp.zeros(shape, dtype).at[shape[0] // 2, shape[1] // 2].set(jnp.eye(shape[2]))


class Corrector(nn.Module):
    """A small residual network on normalised images (B, H, W, 3). It starts as the identity, followed by BatchNorm."""

    blocks: int
    width: int
    axis: str | None = None  # The devices that BatchNorm is synchronised over.

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = Conv(3, use_bias=False, kernel_init=_identity_kernel, name="colours")(images)
        for index in range(self.blocks):
            hidden = Conv(self.width, 3, use_bias=False, name=f"blocks.{index}.conv1")(x)
            hidden = relu(BatchNorm(False, self.axis, name=f"blocks.{index}.bn")(hidden))
            x += Conv(3, 3, use_bias=False, kernel_init=nn.initializers.zeros, name=f"blocks.{index}.conv2")(hidden)
        return BatchNorm(False, self.axis, name="bn")(x)


def _make_corrector(settings: InversionSettings, axis: str | None = None) -> Corrector:
    return Corrector(settings.reconstruct.blocks, settings.reconstruct.width, axis)


def random_variables(settings: InversionSettings, key: Array) -> Variables:
    """Returns the images to optimise, or the corrector's variables with the distortion that it must undo."""
    params_key, noise_key, filter_key = jax.random.split(key, 3)
    if settings.goal == "invert":
        return {"params": {"images": jax.random.normal(params_key, (settings.image_count, *settings.image_shape))}}
    strength = settings.reconstruct.distortion
    distortion = {
        "noise": strength * jax.random.normal(noise_key, settings.image_shape),
        "filters": _identity_kernel(key, (3, 3, 3, 3)) + strength * jax.random.normal(filter_key, (2, 3, 3, 3, 3)),
    }
    variables = _make_corrector(settings).init(params_key, jnp.zeros((1, *settings.image_shape)))
    return {**variables, "distortion": distortion}


def distort(variables: Variables, images: Array) -> Array:
    """Normalises RGB uint8 images (B, H, W, 3), adds the fixed noise image, and applies the two fixed 3x3 filters."""
    images = imagenet_normalise(images) + variables["distortion"]["noise"]
    for kernel in variables["distortion"]["filters"]:
        images = conv2d(jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect"), kernel, padding=0)
    return images


def correct(settings: InversionSettings, variables: Variables, distorted: Array) -> Array:
    """Applies the corrector to normalised images (B, H, W, 3), with its running BatchNorm statistics."""
    return _make_corrector(settings).apply(variables, distorted)  # type: ignore[return-value]


def target_labels(settings: InversionSettings) -> np.ndarray:
    """Returns the class (N,) that each optimised image should show."""
    return np.arange(settings.image_count, dtype=np.int32) % settings.class_count


def training_images(
    settings: InversionSettings, variables: Variables, batch: Batch, axis: str | None
) -> tuple[Array, Any]:
    """Returns the normalised images (B, H, W, 3) that the parameters give for a batch, and new BatchNorm statistics."""
    if settings.goal == "invert":
        return variables["params"]["images"][batch["index"]], {}
    distorted = distort(variables, batch["image"])
    return _make_corrector(settings, axis).apply(variables, distorted, mutable=["batch_stats"])
