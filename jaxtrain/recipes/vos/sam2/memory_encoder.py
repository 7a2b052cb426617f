"""Turns a frame's features and an object's mask into a memory entry."""

import flax.linen as nn
import jax
from jax import Array

from jaxtrain.nn.activations import gelu
from jaxtrain.nn.layers import Conv, Linear
from jaxtrain.nn.norms import LayerNorm

_EPSILON = 1e-6


class _MaskDownsampler(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, shrink in enumerate((64, 16, 4, 1)):
            x = Conv(max(4, self.width // shrink), 3, stride=2, name=f"layers.{index}.conv")(x)
            x = gelu(LayerNorm(_EPSILON, name=f"layers.{index}.layer_norm")(x))
        return Conv(self.width, name="final_conv")(x)


class _ConvNeXtBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = LayerNorm(_EPSILON, name="layer_norm")(Conv(width, 7, depthwise=True, name="depthwise_conv")(x))
        y = Linear(width, name="pointwise_conv2")(gelu(Linear(4 * width, name="pointwise_conv1")(y)))
        return x + self.param("layer_scale", nn.initializers.constant(1e-6), (width,)).astype(x.dtype) * y


class MemoryEncoder(nn.Module):
    width: int
    depth: int

    def setup(self) -> None:
        self.mask_downsampler = _MaskDownsampler(self.width)
        self.feature_projection = Conv(self.width)
        self.fuser = [_ConvNeXtBlock(name=f"memory_fuser.layers.{index}") for index in range(self.depth)]
        self.projection = Conv(self.width // 4)

    def project(self, features: Array) -> Array:
        """Does the part of the work that is the same for all objects."""
        return self.feature_projection(features)

    def __call__(self, projected: Array, masks: Array) -> Array:
        """From projected features (O or 1, g, g, C) and masks (O, S, S) in [0, 1] to entries (O, g * g, C / 4)."""
        x = projected + self.mask_downsampler((20 * masks[..., None] - 10).astype(projected.dtype))
        for block in self.fuser:
            x = block(x)
        return jax.lax.collapse(self.projection(x), 1, 3)
