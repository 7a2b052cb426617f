"""The U-Net decoder that depth and segmentation both use, and their heads. Stage i has stride 2^i."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv, Dropout
from jaxtrain.nn.norms import Norm
from jaxtrain.nn.resize import bilinear, upsample_2x

STAGES = (4, 3, 2, 1, 0)  # In the order in which they run.
StageMaps = dict[int, Array]  # Feature maps (B, h, w, C) by stage.
_Conv = partial(Conv, kernel_init=TORCH_DEFAULT)
_ConvWithoutBias = partial(_Conv, use_bias=False)


@dataclass(frozen=True)
class DecoderSettings:
    """The config's `model.decoder` section."""

    widths: tuple[int, ...]
    norm: bool
    rates: tuple[int, ...]
    dropout: float


@dataclass(frozen=True)
class HeadSettings:
    """The config's `model.head` section."""

    stages: tuple[int, ...]
    width: int
    hidden: bool
    stride: int


class Decoder(nn.Module):
    """Monodepth2's decoder, with atrous spatial pyramid pooling as its first block."""

    settings: DecoderSettings
    norm: Norm

    @nn.compact
    def __call__(
        self, x: Array, skips: Sequence[Array], stages: Sequence[int], dropout_keys: Array | None
    ) -> StageMaps:
        """Runs x through the given stages, and returns each one's output. `skips[i]` has stage i's resolution."""
        maps = {}
        for stage in stages:
            width = self.settings.widths[stage]
            if stage == STAGES[0]:
                x = _ASPP(width, self.settings, self.norm, name="pyramid")(x, dropout_keys)
            else:
                x = self._conv_block(x, width, f"stage{stage}.0")
            skip = skips[stage]
            if x.shape[1:3] != skip.shape[1:3]:  # A dilated encoder's last two maps already have one size.
                x = upsample_2x(x)[:, : skip.shape[1], : skip.shape[2]]
            if stage > 0:  # Stage 0's skip is the image, which only gives the size.
                x = jnp.concatenate([x, skip], -1)
            x = self._conv_block(x, width, f"stage{stage}.1")
            maps[stage] = x
        return maps

    def _conv_block(self, x: Array, width: int, name: str) -> Array:
        x = _Conv(width, 3, padding=0, name=f"{name}.conv")(_reflection_pad(x))
        if self.settings.norm:
            x = self.norm(name=f"{name}.norm")(x)
        return nn.elu(x)


class _ASPP(nn.Module):
    """Atrous spatial pyramid pooling (Chen et al., 2017)."""

    width: int
    settings: DecoderSettings
    norm: Norm

    @nn.compact
    def __call__(self, x: Array, dropout_keys: Array | None) -> Array:
        def conv_norm_relu(name: str, x: Array, size: int = 1, dilation: int = 1) -> Array:
            x = _ConvWithoutBias(self.width, size, dilation=dilation, name=f"{name}.conv")(x)
            return relu(self.norm(name=f"{name}.norm")(x))

        branches = [conv_norm_relu("point", x)]
        for index, rate in enumerate(self.settings.rates):
            branches.append(conv_norm_relu(f"atrous.{index}", x, size=3, dilation=rate))
        pooled = conv_norm_relu("pooled", x.mean((1, 2), keepdims=True))
        branches.append(jnp.broadcast_to(pooled, branches[0].shape))
        x = conv_norm_relu("join", jnp.concatenate(branches, -1))
        return Dropout(self.settings.dropout, name="dropout")(x, dropout_keys)


class DisparityHead(nn.Module):
    @nn.compact
    def __call__(self, maps: StageMaps) -> list[Array]:
        """Returns the disparity of stages 0 to 3, each float32 (B, h, w, 1) in (0, 1)."""
        logits = [_Conv(1, 3, padding=0, name=str(stage))(_reflection_pad(maps[stage])) for stage in range(4)]
        return [nn.sigmoid(x.astype(jnp.float32)) for x in logits]


class GatedExchange(nn.Module):
    """PAD-Net's attention-guided distillation (Xu et al., 2018): what one task's features add to the other's."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        gate = Conv(x.shape[-1], 3, use_bias=False, kernel_init=nn.initializers.zeros, name="gate")(x)
        return _ConvWithoutBias(x.shape[-1], 3, name="features")(x) * nn.sigmoid(gate)


class SegmentationHead(nn.Module):
    """The head of `model.segmentation=plain`, which fuses one or more of the decoder's stages."""

    settings: HeadSettings
    class_count: int
    norm: Norm

    @nn.compact
    def __call__(self, maps: StageMaps, dropout_keys: Array | None) -> Array:
        """Returns logits (B, H, W, class_count) at the image's size."""
        settings = self.settings
        image_size = maps[0].shape[1:3]
        head_size = tuple(math.ceil(side / settings.stride) for side in image_size)
        stages = sorted(set(settings.stages))
        projections = [_ConvWithoutBias(settings.width, name=f"stage{stage}")(maps[stage]) for stage in stages]
        x = jnp.concatenate([bilinear(projection, head_size, aligned=False) for projection in projections], -1)
        if settings.hidden:
            x = _ConvWithoutBias(settings.width, 3, name="hidden.conv")(x)
            x = relu(self.norm(name="hidden.norm")(x))
            x = Dropout(0.1, name="dropout")(x, dropout_keys)
        logits = _Conv(self.class_count, name="logits")(x)
        return bilinear(logits, image_size, aligned=False)


def _reflection_pad(x: Array) -> Array:
    """Pads (B, H, W, C) by one pixel on every side."""
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
