"""From latents to images."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.extremes import largest
from jaxtrain.nn.layers import Expand
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.nn.resize import doubled
from jaxtrain.recipes.gan.blocks import (
    Attention,
    Conv,
    DoublingConv,
    blurred,
    in_cells,
    lrelu,
    softmax,
    width_at,
)

_GATED = {16: 128, 32: 256, 64: 512, 128: 1024}  # The map of each side gates the channels of a larger one.
_THIN_FROM = 256  # Blocks that start from this side have three channels.


class SkipLayerExcitation(nn.Module):
    """(B, H, W, C) -> a gate (B, 1, 1, features)."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        cells = in_cells(x, 4)
        pooled = jnp.concatenate([largest(cells, 3), cells.mean(3)], axis=-1)
        hidden = lrelu(Conv(x.shape[-1] // 2, 4, padding=0, name="squeeze")(pooled))
        return nn.sigmoid(Conv(self.features, name="excite")(hidden))


class GlobalContext(nn.Module):
    """(B, H, W, C) -> a gate (B, 1, 1, features), from a learned weighting of the positions (Cao et al., 2019)."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shares = softmax(Conv(1, name="weigh")(x).reshape(len(x), 1, -1), -1)
        pooled = (shares @ x.reshape(len(x), -1, x.shape[-1]))[:, None]
        hidden = lrelu(Conv(max(3, self.features // 2), name="squeeze")(pooled))
        return nn.sigmoid(Conv(self.features, name="excite")(hidden))


CHANNEL_GATES = {"sle": SkipLayerExcitation, "global_context": GlobalContext}


class SpatialGate(nn.Module):
    """(B, H, W, C) -> a gate (B, 2H, 2W, 1), from the mean and the maximum of each group of channels."""

    groups: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        share = math.ceil(x.shape[-1] / self.groups)
        zeros = (share - x.shape[-1] % share) // 2  # Also where the groups come out even, as in the original.
        grouped = jnp.pad(x, [(0, 0)] * 3 + [(zeros, zeros)]).reshape(*x.shape[:3], self.groups, -1)
        maps = Conv(2 * self.groups, 3, name="conv1")(jnp.concatenate([grouped.mean(4), largest(grouped, 4)], axis=-1))
        return nn.sigmoid(Conv(1, 3, name="conv3")(lrelu(DoublingConv(2 * self.groups, name="conv2")(maps))))


class Generator(nn.Module):
    size: int
    channels: int
    widest: int
    attention: tuple[int, ...]  # The sides at which it is applied.
    heads: int
    antialias: bool
    gate: str
    spatial_gates: bool
    axis: str | None = None  # The devices that BatchNorm takes its statistics over.

    @nn.compact
    def __call__(self, latents: Array) -> Array:
        """(B, L) -> (B, size, size, channels), which is meant to lie in [0, 1] and is not clipped."""
        x = self._activated(Expand(2 * latents.shape[1], 4, name="conv4")(latents[:, None, None]))
        length = lax.rsqrt(jnp.square(x.astype(jnp.float32)).sum(-1, keepdims=True) + 1e-24)
        x, gates = (x * length).astype(x.dtype), {}
        while (side := 2 * x.shape[1]) <= self.size:
            before, thin = x, x.shape[1] >= _THIN_FROM
            if x.shape[1] in self.attention:
                x = Attention(self.heads, name=f"attention{x.shape[1]}")(x)
            if self.antialias:
                x = Conv(2 * self._width(side), 3, name=f"conv{side}")(blurred(doubled(x)))
            else:
                x = DoublingConv(2 * self._width(side), name=f"conv{side}")(x)
            x = self._activated(x)
            if (gated := _GATED.get(side)) and gated <= self.size:
                gates[gated] = CHANNEL_GATES[self.gate](self._width(gated), name=f"gate{gated}")(x)
            if side in gates:
                x *= gates[side]
            if self.spatial_gates:
                x *= SpatialGate(1 if thin else 2, name=f"spatial_gate{side}")(before)
        return Conv(self.channels, 3, name="out")(x)

    def _width(self, side: int) -> int:
        return 3 if side > _THIN_FROM else width_at(side // 2, self.widest)

    def _activated(self, x: Array) -> Array:
        return nn.glu(BatchNorm(False, self.axis, name=f"bn{x.shape[1]}")(x))
