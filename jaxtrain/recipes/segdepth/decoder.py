"""The decoder that depth and segmentation both use, and their heads. Stage i has stride 2^i."""

from collections.abc import Sequence
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import TORCH_DEFAULT, Conv, Dropout
from jaxtrain.nn.norms import Norm
from jaxtrain.nn.resize import bilinear, doubled

STAGES = (4, 3, 2, 1, 0)
Maps = dict[int, Array]  # By stage.
_Conv = partial(Conv, kernel_init=TORCH_DEFAULT)
_BareConv = partial(_Conv, use_bias=False)


def mirrored(x: Array) -> Array:
    """(B, H, W, C) with one more pixel on every side."""
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")


class _Pyramid(nn.Module):
    """Atrous spatial pyramid pooling (Chen et al., 2017)."""

    width: int
    settings: ConfigDict
    norm: Norm

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        def branch(name: str, x: Array, size: int = 1, dilation: int = 1) -> Array:
            x = _BareConv(self.width, size, dilation=dilation, name=f"{name}.conv")(x)
            return relu(self.norm(name=f"{name}.norm")(x))

        maps = [branch("point", x), *(branch(f"atrous.{i}", x, 3, rate) for i, rate in enumerate(self.settings.rates))]
        pooled = jnp.broadcast_to(branch("pooled", x.mean((1, 2), keepdims=True)), maps[0].shape)
        return Dropout(self.settings.dropout, name="dropout")(
            branch("join", jnp.concatenate([*maps, pooled], -1)), keys
        )


class Decoder(nn.Module):
    settings: ConfigDict
    norm: Norm

    @nn.compact
    def __call__(self, x: Array, skips: Sequence[Array], stages: Sequence[int], keys: Array | None) -> Maps:
        """Takes x through the stages. `skips` are the images and then the encoder's maps."""
        maps = {}
        for stage in stages:
            width, skip = self.settings.widths[stage], skips[stage]
            if stage == STAGES[0]:
                x = _Pyramid(width, self.settings, self.norm, name="pyramid")(x, keys)
            else:
                x = self._block(x, width, f"stage{stage}.0")
            x = x if x.shape[1:3] == skip.shape[1:3] else doubled(x)[:, : skip.shape[1], : skip.shape[2]]
            x = maps[stage] = self._block(jnp.concatenate([x, skip], -1) if stage else x, width, f"stage{stage}.1")
        return maps

    def _block(self, x: Array, width: int, name: str) -> Array:
        x = _Conv(width, 3, padding=0, name=f"{name}.conv")(mirrored(x))
        return nn.elu(self.norm(name=f"{name}.norm")(x) if self.settings.norm else x)


class Disparities(nn.Module):
    @nn.compact
    def __call__(self, maps: Maps) -> list[Array]:
        """float32 (B, h, w, 1) in (0, 1), from stage 0 to stage 3."""
        logits = [_Conv(1, 3, padding=0, name=str(stage))(mirrored(maps[stage])) for stage in range(4)]
        return [nn.sigmoid(x.astype(jnp.float32)) for x in logits]


class Exchange(nn.Module):
    """What one task's features give to the other's, through a gate (Xu et al., 2018)."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        gate = Conv(x.shape[-1], 3, use_bias=False, kernel_init=nn.initializers.zeros, name="gate")(x)
        return _BareConv(x.shape[-1], 3, name="features")(x) * nn.sigmoid(gate)


class PlainHead(nn.Module):
    settings: ConfigDict
    classes: int
    norm: Norm

    @nn.compact
    def __call__(self, maps: Maps, keys: Array | None) -> Array:
        width, size = self.settings.width, tuple(-(-side // self.settings.stride) for side in maps[0].shape[1:3])
        narrowed = [_BareConv(width, name=f"stage{stage}")(maps[stage]) for stage in sorted({*self.settings.stages})]
        x = jnp.concatenate([bilinear(own, size, aligned=False) for own in narrowed], -1)
        if self.settings.hidden:
            x = relu(self.norm(name="hidden.norm")(_BareConv(width, 3, name="hidden.conv")(x)))
            x = Dropout(0.1, name="dropout")(x, keys)
        return bilinear(_Conv(self.classes, name="logits")(x), maps[0].shape[1:3], aligned=False)
