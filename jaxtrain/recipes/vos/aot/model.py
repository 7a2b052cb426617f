"""The segmenter: encoder, identity bank, a stack of propagation blocks, and a decoder."""

from functools import partial
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn import imagenet
from jaxtrain.nn.activations import relu
from jaxtrain.nn.backbones.swin import RELATIVE_POSITION_INDEX
from jaxtrain.nn.conv import conv2d, matmul
from jaxtrain.nn.layers import Conv, Dropout, fan_in_bias
from jaxtrain.nn.norms import BatchNorm, GroupNorm, LayerNorm
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.vos.aot.blocks import Dropouts, GPMBlock, Kept, LSTTBlock
from jaxtrain.recipes.vos.aot.encoders import ENCODERS
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.trees import Variables

STRIDE = 16
# In the original's checkpoints, and never used. Kept so that exports load there.
UNUSED_TENSOR = "LSTT.mask_token"
OPTIONAL_TENSORS = {UNUSED_TENSOR: 0, "*.relative_position_index": RELATIVE_POSITION_INDEX}
IDENTITY_PARAMETERS = ("patch_wise_id_bank.*", "id_norm.*")


class Features(NamedTuple):
    """A frame's maps (B, h, w, C): the decoder's shortcuts at strides 4, 8 and 16, and the blocks' input."""

    stride4: Array
    stride8: Array
    stride16: Array
    top: Array


class _IdentityBank(nn.Module):
    """A stride-16 convolution to (B, h, w, width), of probabilities (B, C, H, W) or of labels (B, H, W) as one-hot."""

    width: int
    channels: int
    aligned: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, labels: Array) -> Array:
        size = STRIDE + self.aligned
        kernel = self.param("kernel", nn.initializers.orthogonal(size**-2), (size, size, self.channels, self.width))
        margin = STRIDE // 2 * self.aligned
        bias, kernel = fan_in_bias(self, kernel).astype(self.dtype), kernel.astype(self.dtype)
        if labels.ndim == 4:
            return conv2d(jnp.moveaxis(labels, 1, -1).astype(self.dtype), kernel, stride=STRIDE, padding=margin) + bias
        padded = jnp.pad(labels, ((0, 0), (margin, margin), (margin, margin)), constant_values=self.channels)
        rows, columns = (np.arange(0, side - size + 1, STRIDE)[:, None] + np.arange(size) for side in padded.shape[1:])
        patches = padded[:, rows][:, :, :, columns].swapaxes(2, 3)
        one_hot = jax.nn.one_hot(patches, self.channels, dtype=self.dtype)
        return matmul(one_hot.reshape(*patches.shape[:3], -1), kernel.reshape(-1, self.width)) + bias


class _ConvNormReLU(nn.Module):
    features: int
    size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return relu(GroupNorm(8, name="gn")(Conv(self.features, self.size, name="conv")(x)))


class _Decoder(nn.Module):
    """A feature pyramid from the blocks' output up to logits (B, H / 4, W / 4, channels)."""

    width: int
    channels: int
    aligned: bool

    @nn.compact
    def __call__(self, x: Array, features: Features) -> Array:
        x = _ConvNormReLU(self.width, 1, name="conv_in")(x)
        for stride, shortcut, width in (
            (16, features.stride16, self.width),
            (8, features.stride8, self.width // 2),
            (4, features.stride4, self.width // 2),
        ):
            x = bilinear(x, shortcut.shape[1:3], aligned=self.aligned)
            x += Conv(x.shape[-1], name=f"adapter_{stride}x")(shortcut)
            x = _ConvNormReLU(width, 3, name=f"conv_{stride}x")(x)
        return Conv(self.channels, name="conv_out")(x)


class Segmenter(nn.Module):
    """AOT or DeAOT. The fields are the config's `model` keys; `keys` are one per example, or None for no dropout."""

    family: str
    encoder: str
    blocks: int
    width: int
    heads: int
    max_objects: int
    aligned: bool
    frozen_bn: bool
    dropout: Dropouts
    fused_attention: bool
    dtype: DTypeLike = jnp.float32
    axis: str | None = None  # The devices that live BatchNorm takes its statistics over.

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        apart = ("pretrained", "wired", "rematerialise", "dropout")
        fields = {key: value for key, value in config.model.items() if key not in apart}
        return cls(**fields, dropout=Dropouts(**config.model.dropout), dtype=compute_dtype(config.precision))

    @nn.nowrap
    def random_variables(self, key: Array) -> Variables:
        side = 2 * STRIDE + self.aligned
        return dict(self.init(key, jnp.zeros((1, side, side, 3)), jnp.zeros((1, side, side), jnp.uint8)))

    def setup(self) -> None:
        channels, numbers = self.max_objects + 1, range(self.blocks)
        self.backbone = ENCODERS[self.encoder].build(norm=partial(BatchNorm, self.frozen_bn, self.axis), name="encoder")
        self.encoder_projector = Conv(self.width)
        self.patch_wise_id_bank = _IdentityBank(self.width, channels, self.aligned, self.dtype)
        self.decoder = _Decoder(self.width, channels, self.aligned)
        self.drop_input, self.drop_identity = Dropout(self.dropout.input), Dropout(self.dropout.identity)
        rates = [self.dropout] * self.blocks
        if self.dropout.path_rises:
            rates = [
                self.dropout._replace(path=path) for path in np.linspace(0, self.dropout.path, self.blocks).tolist()
            ]
        self.stack: list[Any]
        if self.family == "aot":
            self.stack = [
                LSTTBlock(self.width, self.heads, rates[i], self.fused_attention, name=f"LSTT.layers.{i}")
                for i in numbers
            ]
            self.output_norms = [LayerNorm(name=f"LSTT.decoder_norms.{i}") for i in numbers]
            self.variable("constants", UNUSED_TENSOR, jnp.zeros, (1, 1, self.width))
        else:
            self.stack = [GPMBlock(self.width, i == 0, rates[i], name=f"LSTT.layers.{i}") for i in numbers]
            self.output_norm = GroupNorm(2, name="LSTT.decoder_norms.0.gn")
            self.id_norm = LayerNorm()

    def __call__(self, images: Array, labels: Array) -> Array:
        """The logits of a reference frame. This touches every variable, so it serves `init`."""
        features = self.encode(images)
        return self.decode(self.refer(features.top, self.embed(labels))[0], features)

    def encode(self, images: Array, keys: Array | None = None) -> Features:
        """images: (B, H, W, 3), RGB in 0..255."""
        maps = self.backbone(imagenet.normalised(images).astype(self.dtype), keys)
        return Features(maps[0], maps[1], maps[2], self.encoder_projector(maps[-1]))

    def embed(self, labels: Array, keys: Array | None = None) -> Array:
        """Identity channels (B, H, W), or their probabilities (B, C, H, W) -> (B, h, w, width). Void has no channel."""
        identities = self.patch_wise_id_bank(labels)
        return self.drop_identity(identities if self.family == "aot" else self.id_norm(identities), keys)

    def refer(self, top: Array, identities: Array, keys: Array | None = None) -> tuple[Array, list[Entry]]:
        """The pass over a frame whose labels are known. Returns the decoder's input and each block's entry."""
        outputs, entries = [self.drop_input(top, keys)], []
        for block in self.stack:
            prepared, kept = block.prepare(outputs[-1], keys)
            entries.append(block.entry(kept, identities))
            outputs.append(block(prepared, kept, Memory.of(entries[-1]), keys))
        return self._decoder_input(top, outputs[1:]), entries

    def propagate(self, top: Array, memories: list[Memory], keys: Array | None = None) -> tuple[Array, list[Kept]]:
        """The pass over a frame whose labels are sought. Returns the decoder's input and what `entries` needs."""
        outputs, all_kept = [self.drop_input(top, keys)], []
        for block, memory in zip(self.stack, memories, strict=True):
            prepared, kept = block.prepare(outputs[-1], keys)
            all_kept.append(kept)
            outputs.append(block(prepared, kept, memory, keys))
        return self._decoder_input(top, outputs[1:]), all_kept

    def entries(self, all_kept: list[Kept], identities: Array) -> list[Entry]:
        return [block.entry(kept, identities) for block, kept in zip(self.stack, all_kept, strict=True)]

    def decode(self, x: Array, features: Features) -> Array:
        """Float32 logits (B, max_objects + 1, H / 4, W / 4).

        Channels come first from here on: a softmax over a short last axis does not vectorise.
        """
        return jnp.moveaxis(self.decoder(x, features), -1, 1).astype(jnp.float32)

    def _decoder_input(self, top: Array, outputs: list[Array]) -> Array:
        if self.family == "deaot":
            return self.output_norm(outputs[-1])
        normalised = [norm(x) for norm, x in zip(self.output_norms, outputs, strict=True)]
        return jnp.concatenate([top, *normalised], axis=-1)


def full_size_logits(logits: Array, object_counts: Array, size: tuple[int, ...], aligned: bool) -> Array:
    """(B, C, h, w) -> (B, C, *size), with the channels above each example's object count (B,) excluded."""
    known = jnp.arange(logits.shape[1]) <= object_counts[:, None]
    return jnp.where(known[:, :, None, None], bilinear(logits, size, aligned=aligned, axes=(2, 3)), -1e10)
