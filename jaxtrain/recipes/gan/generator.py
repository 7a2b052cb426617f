"""The generator, and the gates through which its low-resolution maps modulate the high-resolution ones."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.extremes import select_max_along
from jaxtrain.nn.layers import Expand
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.nn.resize import upsample_2x
from jaxtrain.recipes.gan.blocks import (
    Attention,
    Conv,
    DoublingConv,
    blur,
    channels_at,
    float32_softmax,
    leaky_relu,
    pooling_windows,
)

_GATED_SIDES = {16: 128, 32: 256, 64: 512, 128: 1024}  # The map of each side gates the channels of a larger one.
_MAX_WIDE_SIDE = 256  # Larger maps have only three channels.


class SkipLayerExcitation(nn.Module):
    """A channel gate (B, 1, 1, features), from a map (B, H, W, C) that is max- and mean-pooled to 4x4."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        windows = pooling_windows(x, 4)
        pooled = jnp.concatenate([select_max_along(windows, 3), windows.mean(3)], axis=-1)
        hidden = leaky_relu(Conv(x.shape[-1] // 2, 4, padding=0, name="squeeze")(pooled))
        return nn.sigmoid(Conv(self.features, name="excite")(hidden))


class GlobalContext(nn.Module):
    """A channel gate (B, 1, 1, features), from a map (B, H, W, C) by attention pooling (Cao et al., 2019)."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weights = float32_softmax(Conv(1, name="weigh")(x).reshape(len(x), 1, -1), -1)
        pooled = (weights @ x.reshape(len(x), -1, x.shape[-1]))[:, None]
        hidden = leaky_relu(Conv(max(3, self.features // 2), name="squeeze")(pooled))
        return nn.sigmoid(Conv(self.features, name="excite")(hidden))


CHANNEL_GATES = {"sle": SkipLayerExcitation, "global_context": GlobalContext}


class SpatialGate(nn.Module):
    """A spatial gate (B, 2H, 2W, 1), from the mean and the maximum of each group of a map's channels (B, H, W, C)."""

    groups: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        group_size = math.ceil(x.shape[-1] / self.groups)
        padding = (group_size - x.shape[-1] % group_size) // 2  # The original pads even if the groups come out even.
        x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (padding, padding)))
        grouped = x.reshape(*x.shape[:3], self.groups, -1)
        pooled = jnp.concatenate([grouped.mean(4), select_max_along(grouped, 4)], axis=-1)
        hidden = Conv(2 * self.groups, 3, name="conv1")(pooled)
        hidden = leaky_relu(DoublingConv(2 * self.groups, name="conv2")(hidden))
        return nn.sigmoid(Conv(1, 3, name="conv3")(hidden))


class Generator(nn.Module):
    """A stack of upsampling blocks from 4x4 to `size`. Its other fields are explained in the config's `model`."""

    size: int
    channels: int
    widest: int
    attention: tuple[int, ...]
    heads: int
    antialias: bool
    gate: str
    spatial_gates: bool
    axis: str | None = None  # The devices that BatchNorm is synchronised over.

    @nn.compact
    def __call__(self, latents: Array) -> Array:
        """Maps latents (B, L) to images (B, size, size, channels), which should lie in [0, 1] but are not clipped."""
        x = Expand(2 * latents.shape[1], 4, name="conv4")(latents[:, None, None])
        x = _l2_normalise(self._batch_norm_glu(x))
        channel_gates = {}
        while x.shape[1] < self.size:
            block_input = x
            x = self._upsample(x)
            side = x.shape[1]
            gated_side = _GATED_SIDES.get(side)
            if gated_side and gated_side <= self.size:
                gate = CHANNEL_GATES[self.gate](self._channels_at(gated_side), name=f"gate{gated_side}")
                channel_gates[gated_side] = gate(x)
            if side in channel_gates:
                x *= channel_gates[side]
            if self.spatial_gates:
                groups = 1 if side > _MAX_WIDE_SIDE else 2
                x *= SpatialGate(groups, name=f"spatial_gate{side}")(block_input)
        return Conv(self.channels, 3, name="out")(x)

    def _upsample(self, x: Array) -> Array:
        """Applies one block, which doubles the resolution."""
        if x.shape[1] in self.attention:
            x = Attention(self.heads, name=f"attention{x.shape[1]}")(x)
        side = 2 * x.shape[1]
        features = 2 * self._channels_at(side)  # The GLU halves them.
        if self.antialias:
            x = Conv(features, 3, name=f"conv{side}")(blur(upsample_2x(x)))
        else:
            x = DoublingConv(features, name=f"conv{side}")(x)
        return self._batch_norm_glu(x)

    def _channels_at(self, side: int) -> int:
        return 3 if side > _MAX_WIDE_SIDE else channels_at(side // 2, self.widest)

    def _batch_norm_glu(self, x: Array) -> Array:
        return nn.glu(BatchNorm(False, self.axis, name=f"bn{x.shape[1]}")(x))


def _l2_normalise(x: Array) -> Array:
    """Scales each position's channels to unit length. The norm is taken in float32."""
    inverse_norm = lax.rsqrt(jnp.square(x.astype(jnp.float32)).sum(-1, keepdims=True) + 1e-24)
    return (x * inverse_norm).astype(x.dtype)
