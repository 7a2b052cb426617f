"""The AOT and DeAOT network: an encoder, an identity bank, a stack of propagation blocks, and an FPN decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.engine.step.precision import compute_dtype
from jaxtrain.nn.activations import relu
from jaxtrain.nn.backbones.pyramid import pyramid
from jaxtrain.nn.backbones.registry import Backbone, find_backbone, named_module
from jaxtrain.nn.backbones.swin import RELATIVE_POSITION_INDEX
from jaxtrain.nn.conv import conv2d, matmul
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.nn.layers import Conv, Dropout, fan_in_bias
from jaxtrain.nn.norms import BatchNorm, GroupNorm, LayerNorm
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.vos.aot.blocks import DropoutRates, GPMBlock, LSTTBlock, PendingEntry
from jaxtrain.recipes.vos.aot.memory import Entry, Memory
from jaxtrain.trees import Variables

STRIDE = 16
MASKED_LOGIT = -1e10  # Identity channels that belong to no object get this logit.
# The original's checkpoints hold this tensor but never use it. It is kept so that the original can load our exports.
UNUSED_TENSOR = "LSTT.mask_token"
# A checkpoint may lack these tensors, which then get these values.
OPTIONAL_TENSORS = {UNUSED_TENSOR: 0, "*.relative_position_index": RELATIVE_POSITION_INDEX}
IDENTITY_PARAMETERS = ("patch_wise_id_bank.*", "id_norm.*")


class Features(NamedTuple):
    """A frame's feature maps (B, h, w, C). The first three are the decoder's skip connections."""

    stride4: Array
    stride8: Array
    stride16: Array
    top: Array  # The input of the propagation blocks, at stride 16.


class _IdentityBank(nn.Module):
    """The identity embedding (B, h, w, width): a stride-16 convolution of probabilities or of one-hot labels."""

    width: int
    channels: int
    aligned: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, labels: Array) -> Array:
        """Embeds probabilities (B, C, H, W) or labels (B, H, W). A label of C or more adds nothing."""
        size, padding = (STRIDE + 1, STRIDE // 2) if self.aligned else (STRIDE, 0)
        kernel = self.param("kernel", nn.initializers.orthogonal(size**-2), (size, size, self.channels, self.width))
        bias = fan_in_bias(self, kernel).astype(self.dtype)
        kernel = kernel.astype(self.dtype)
        if labels.ndim == 4:
            probabilities = jnp.moveaxis(labels, 1, -1).astype(self.dtype)
            return conv2d(probabilities, kernel, stride=STRIDE, padding=padding) + bias

        # The patches are gathered before they are made one-hot, so that the convolution is one matrix product.
        padded = jnp.pad(labels, ((0, 0), (padding, padding), (padding, padding)), constant_values=self.channels)
        rows, columns = (np.arange(0, side - size + 1, STRIDE)[:, None] + np.arange(size) for side in padded.shape[1:])
        patches = padded[:, rows][:, :, :, columns].swapaxes(2, 3)
        # The channels precede the patch's pixels, because a comparison along so short a last axis does not vectorise.
        one_hot = jax.nn.one_hot(lax.collapse(patches, 3), self.channels, dtype=self.dtype, axis=3)
        return matmul(lax.collapse(one_hot, 3), jnp.moveaxis(kernel, 2, 0).reshape(-1, self.width)) + bias


class ConvNormReLU(nn.Module):
    features: int
    size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = Conv(self.features, self.size, name="conv")(x)
        return relu(GroupNorm(8, name="gn")(x))


class _Decoder(nn.Module):
    """A feature pyramid network (FPN) from the blocks' output up to logits (B, H / 4, W / 4, channels)."""

    width: int
    channels: int
    aligned: bool

    @nn.compact
    def __call__(self, x: Array, features: Features) -> Array:
        x = ConvNormReLU(self.width, 1, name="conv_in")(x)
        for stride, skip, width in (
            (16, features.stride16, self.width),
            (8, features.stride8, self.width // 2),
            (4, features.stride4, self.width // 2),
        ):
            x = bilinear(x, skip.shape[1:3], aligned=self.aligned)
            x += Conv(x.shape[-1], name=f"adapter_{stride}x")(skip)
            x = ConvNormReLU(width, 3, name=f"conv_{stride}x")(x)
        return Conv(self.channels, name="conv_out")(x)


class Segmenter(nn.Module):
    """AOT or DeAOT. The fields are the config's `model` keys.

    The methods' `keys` (B,) are one random key for each example, for dropout. At inference they are None.
    """

    family: str
    encoder: Backbone
    blocks: int
    width: int
    heads: int
    max_objects: int
    aligned: bool
    frozen_bn: bool
    dropout: DropoutRates
    fused_attention: bool
    block: Callable[[], Any] | None = None  # It builds a user's own block.
    dtype: DTypeLike = jnp.float32
    axis: str | None = None  # The device axis over which BatchNorm is synchronised, unless it is frozen.

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        fields = {key: value for key, value in config.model.items() if key in Segmenter.__annotations__}
        fields |= {
            "encoder": find_backbone("model.encoder", config.model.encoder, config),
            "block": partial(load_function("model.block", config.model.block), config) if config.model.block else None,
            "dropout": DropoutRates(**config.model.dropout),
            "dtype": compute_dtype(config.precision),
            "axis": None,
        }
        return cls(**fields)

    @nn.nowrap
    def random_variables(self, key: Array) -> Variables:
        side = 2 * STRIDE + int(self.aligned)
        images = jnp.zeros((1, side, side, 3))
        labels = jnp.zeros((1, side, side), jnp.uint8)
        return dict(self.init(key, images, labels))

    def setup(self) -> None:
        channels = self.max_objects + 1
        self.backbone = self.encoder.dense_module(STRIDE, partial(BatchNorm, self.frozen_bn, self.axis), name="encoder")
        self.encoder_projector = Conv(self.width)
        self.patch_wise_id_bank = _IdentityBank(self.width, channels, self.aligned, self.dtype)
        self.decoder = _Decoder(self.width, channels, self.aligned)
        self.drop_input = Dropout(self.dropout.input)
        self.drop_identity = Dropout(self.dropout.identity)
        block_rates = _dropout_rates_by_block(self.dropout, self.blocks)
        self.stack = [self._make_block(index, rates) for index, rates in enumerate(block_rates)]
        if self.family == "aot":
            self.output_norms = [LayerNorm(name=f"LSTT.decoder_norms.{index}") for index in range(self.blocks)]
            self.variable("constants", UNUSED_TENSOR, jnp.zeros, (1, 1, self.width))
        else:
            self.output_norm = GroupNorm(2, name="LSTT.decoder_norms.0.gn")
            self.id_norm = LayerNorm()

    @nn.nowrap
    def _make_block(self, index: int, rates: DropoutRates) -> Any:
        name = f"LSTT.layers.{index}"
        if self.block:
            return named_module("model.block", self.block(), name)
        if self.family == "aot":
            return LSTTBlock(self.width, self.heads, rates, self.fused_attention, name=name)
        return GPMBlock(self.width, first=index == 0, rates=rates, name=name)

    @nn.nowrap
    def _feature_maps(self, images: Array, keys: Array | None) -> list[Array]:
        """Returns the decoder's skips at strides 4, 8 and 16, and then the encoder's deepest map, at stride 16."""
        return pyramid(self.backbone, imagenet_normalise(images).astype(self.dtype), (4, 8, STRIDE, STRIDE), keys)

    def __call__(self, images: Array, labels: Array) -> Array:
        """Returns the logits of a reference frame. This uses every variable, so `init` can call it."""
        features = self.encode(images)
        decoder_input, _ = self.refer(features.top, self.embed(labels))
        return self.decode(decoder_input, features)

    def encode(self, images: Array, keys: Array | None = None) -> Features:
        """Returns the features of RGB images (B, H, W, 3) in 0..255."""
        maps = self._feature_maps(images, keys)
        return Features(maps[0], maps[1], maps[2], top=self.encoder_projector(maps[-1]))

    def embed(self, labels: Array, keys: Array | None = None) -> Array:
        """Returns the identity embedding (B, h, w, width) of labels (B, H, W) or probabilities (B, C, H, W).

        The labels are identity channels. Void has no channel, and adds nothing.
        """
        identities = self.patch_wise_id_bank(labels)
        if self.family != "aot":
            identities = self.id_norm(identities)
        return self.drop_identity(identities, keys)

    def refer(self, top: Array, identities: Array, keys: Array | None = None) -> tuple[Array, list[Entry]]:
        """Runs the blocks on a reference frame, as its own memory. Returns the decoder's input and the entries."""
        x = self.drop_input(top, keys)
        outputs, entries = [], []
        for block in self.stack:
            prepared, kept = block.prepare(x, keys)
            entry = block.make_entry(kept, identities)
            x = block(prepared, kept, Memory.of(entry), keys)
            outputs.append(x)
            entries.append(entry)
        return self._decoder_input(top, outputs), entries

    def propagate(
        self, top: Array, memories: list[Memory], keys: Array | None = None
    ) -> tuple[Array, list[PendingEntry]]:
        """Runs the blocks on a frame without labels. Returns the decoder's input and the argument for `entries`."""
        x = self.drop_input(top, keys)
        outputs, kept_by_block = [], []
        for block, memory in zip(self.stack, memories, strict=True):
            prepared, kept = block.prepare(x, keys)
            x = block(prepared, kept, memory, keys)
            outputs.append(x)
            kept_by_block.append(kept)
        return self._decoder_input(top, outputs), kept_by_block

    def entries(self, kept_by_block: list[PendingEntry], identities: Array) -> list[Entry]:
        """Returns each block's memory entry for a propagated frame, given the identity embedding of its labels."""
        return [block.make_entry(kept, identities) for block, kept in zip(self.stack, kept_by_block, strict=True)]

    def decode(self, x: Array, features: Features) -> Array:
        """Returns float32 logits (B, max_objects + 1, H / 4, W / 4).

        The channels come first from here on, because a softmax over a short last axis does not vectorise.
        """
        return jnp.moveaxis(self.decoder(x, features), -1, 1).astype(jnp.float32)

    def _decoder_input(self, top: Array, block_outputs: list[Array]) -> Array:
        if self.family == "deaot":
            return self.output_norm(block_outputs[-1])
        outputs = [norm(output) for norm, output in zip(self.output_norms, block_outputs, strict=True)]
        return jnp.concatenate([top, *outputs], axis=-1)


def _dropout_rates_by_block(rates: DropoutRates, blocks: int) -> list[DropoutRates]:
    if not rates.path_rises:
        return [rates] * blocks
    return [rates._replace(path=path) for path in np.linspace(0, rates.path, blocks).tolist()]


def full_size_logits(logits: Array, object_counts: Array, size: tuple[int, ...], aligned: bool) -> Array:
    """Upsamples logits (B, C, h, w) to (B, C, *size), and masks the channels above each example's object count (B,)."""
    is_used = jnp.arange(logits.shape[1]) <= object_counts[:, None]
    return jnp.where(is_used[:, :, None, None], bilinear(logits, size, aligned=aligned, axes=(2, 3)), MASKED_LOGIT)
