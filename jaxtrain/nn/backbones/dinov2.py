"""DINOv2 (Oquab et al., 2023): a vision transformer whose self-supervised features match well across images.

Module names are those of `facebook/dinov2-small` on the Hugging Face hub.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import gelu, relu
from jaxtrain.nn.attention import global_attention
from jaxtrain.nn.bicubic import bicubic
from jaxtrain.nn.layers import Conv, Linear
from jaxtrain.nn.norms import GroupNorm, LayerNorm
from jaxtrain.nn.resize import bilinear

PATCH = 14
_POSITION_GRID = 37
_CHANNELS_PER_HEAD = 64
_EPSILON = 1e-6


class Tokens(NamedTuple):
    image: Array  # (B, C): the class token.
    patches: Array  # (B, H / 14, W / 14, C)


class _Layer(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]

        def layer_scale(number: int) -> Array:
            return self.param(f"layer_scale{number}.lambda1", nn.initializers.ones, (width,)).astype(x.dtype)

        y = LayerNorm(_EPSILON, name="norm1")(x)
        query, key, value = (Linear(width, name=f"attention.attention.{name}")(y) for name in ("query", "key", "value"))
        attended = global_attention(query, key, value, width // _CHANNELS_PER_HEAD)
        x += layer_scale(1) * Linear(width, name="attention.output.dense")(attended)
        hidden = gelu(Linear(4 * width, name="mlp.fc1")(LayerNorm(_EPSILON, name="norm2")(x)))
        return x + layer_scale(2) * Linear(width, name="mlp.fc2")(hidden)


class DINOv2(nn.Module):
    """Encodes normalised images (B, H, W, 3) whose sides are multiples of 14. A lower `depth` drops the last layers."""

    width: int = 384
    depth: int = 12

    @nn.compact
    def __call__(self, images: Array) -> Tokens:
        init, width = nn.initializers.truncated_normal(0.02), self.width
        patches = Conv(width, PATCH, stride=PATCH, padding=0, name="embeddings.patch_embeddings.projection")(images)
        positions = self.param("embeddings.position_embeddings", init, (1, 1 + _POSITION_GRID**2, width))
        class_token = self.param("embeddings.cls_token", init, (1, 1, width)) + positions[:, :1]
        grid = bicubic(positions[:, 1:].reshape(1, _POSITION_GRID, _POSITION_GRID, width), patches.shape[1:3])
        tokens = (patches + grid.astype(images.dtype)).reshape(len(images), -1, width)
        x = jnp.concatenate([class_token.astype(images.dtype).repeat(len(images), axis=0), tokens], axis=1)
        for index in range(self.depth):
            x = _Layer(name=f"encoder.layer.{index}")(x)
        x = LayerNorm(_EPSILON, name="layernorm")(x)
        return Tokens(x[:, 0], x[:, 1:].reshape(patches.shape))


class DINOv2Pyramid(nn.Module):
    """The transformer, `vit`, as a backbone.

    With a stem, it returns maps at strides 4, 8 and 16. The last is the transformer's, which sees the image at 14/16 of
    its size. It has no finer ones, so those come from a small convolutional stem, which has no pretrained weights.

    Without a stem, its one map holds the class token beside each patch's, so that its mean is what DINOv2's authors
    classify. The image is resized to the nearest multiples of 14.
    """

    width: int = 384
    depth: int = 12
    with_stem: bool = False

    @property
    def multiple(self) -> int:
        return 16 if self.with_stem else 1

    @nn.compact
    def __call__(self, images: Array, keys: Array | None = None) -> list[Array]:
        cell = 16 if self.with_stem else PATCH
        size = tuple(max(1, round(side / cell)) * PATCH for side in images.shape[1:3])
        tokens = DINOv2(self.width, self.depth, name="vit")(bilinear(images, size, aligned=False))
        if not self.with_stem:
            return [jnp.concatenate(jnp.broadcast_arrays(tokens.image[:, None, None], tokens.patches), axis=-1)]

        def stem_layer(x: Array, name: str, features: int, size: int, stride: int) -> Array:
            x = Conv(features, size, stride=stride, padding=(size - stride) // 2, name=f"stem.{name}.conv")(x)
            return relu(GroupNorm(8, name=f"stem.{name}.norm")(x))

        stride4 = stem_layer(images, "down4", 48, size=8, stride=4)
        stride4 = stem_layer(stride4, "mix4", 48, size=3, stride=1)
        stride8 = stem_layer(stride4, "down8", 96, size=2, stride=2)
        stride8 = stem_layer(stride8, "mix8", 96, size=3, stride=1)
        return [stride4, stride8, tokens.patches]
