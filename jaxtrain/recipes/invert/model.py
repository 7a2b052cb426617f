"""What is optimised: the images themselves, or a network that undoes a distortion of real ones."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch
from jaxtrain.nn.activations import relu
from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.imagenet import normalised
from jaxtrain.nn.layers import Conv
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.trees import Variables


def _identity(key: Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
    """The kernel (k, k, C, C) that changes nothing."""
    return jnp.zeros(shape, dtype).at[shape[0] // 2, shape[1] // 2].set(jnp.eye(shape[2]))


class Corrector(nn.Module):
    """Normalised images (B, H, W, 3) -> the same. Until its last BatchNorm, it starts as the identity."""

    blocks: int
    width: int
    axis: str | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = Conv(3, use_bias=False, kernel_init=_identity, name="colours")(x)
        for index in range(self.blocks):
            y = Conv(self.width, 3, use_bias=False, name=f"blocks.{index}.conv1")(x)
            y = relu(BatchNorm(False, self.axis, name=f"blocks.{index}.bn")(y))
            x += Conv(3, 3, use_bias=False, kernel_init=nn.initializers.zeros, name=f"blocks.{index}.conv2")(y)
        return BatchNorm(False, self.axis, name="bn")(x)


def _corrector(config: ConfigDict, axis: str | None = None) -> Corrector:
    return Corrector(config.reconstruct.blocks, config.reconstruct.width, axis)


def random_variables(config: ConfigDict, key: Array) -> Variables:
    shape, (own_key, noise_key, kernel_key) = (config.data.size, config.data.size, 3), jax.random.split(key, 3)
    if config.goal == "invert":
        return {"params": {"images": jax.random.normal(own_key, (config.invert.images, *shape))}}
    strength = config.reconstruct.distortion
    distortion = {
        "noise": strength * jax.random.normal(noise_key, shape),
        "filters": _identity(key, (3, 3, 3, 3)) + strength * jax.random.normal(kernel_key, (2, 3, 3, 3, 3)),
    }
    return dict(_corrector(config).init(own_key, jnp.zeros((1, *shape)))) | {"distortion": distortion}


def distorted(variables: Variables, images: Array) -> Array:
    """RGB uint8 (B, H, W, 3) -> normalised, with a fixed noise image added, and through two fixed filters."""
    x = normalised(images) + variables["distortion"]["noise"]
    for kernel in variables["distortion"]["filters"]:
        x = conv2d(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect"), kernel, padding=0)
    return x


def corrected(config: ConfigDict, variables: Variables, images: Array) -> Array:
    return _corrector(config).apply(variables, images)  # type: ignore[return-value]


def intended_classes(config: ConfigDict) -> np.ndarray:
    """Of the optimised images."""
    return np.arange(config.invert.images, dtype=np.int32) % len(config.data.classes)


def training_images(config: ConfigDict, variables: Variables, batch: Batch, axis: str | None) -> tuple[Array, Any]:
    """The batch's normalised images (B, H, W, 3), which depend on the parameters, and new BatchNorm statistics."""
    if config.goal == "invert":
        return variables["params"]["images"][batch["index"]], {}
    return _corrector(config, axis).apply(variables, distorted(variables, batch["image"]), mutable=["batch_stats"])
