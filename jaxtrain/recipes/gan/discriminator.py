"""From images to logits, which are low for real ones, and back to images."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.recipes.gan.blocks import Attention, Conv, DoublingConv, blurred, in_cells, lrelu, width_at

_LARGEST_RESIDUAL, _SHAPE_SIDE, _QUADRANTS_FROM = 256, 32, 512


class Verdict(NamedTuple):
    logits: Array  # (B, 1 or 25), float32.
    shape_logit: Array  # (B, 1), float32.
    maps: dict[int, Array]  # The residual blocks' outputs by their side.


def _resized(images: Array, side: int) -> Array:
    """PyTorch's `nearest`, between powers of two."""
    if (step := images.shape[1] // side) > 0:
        return images[:, ::step, ::step]
    return images.repeat(side // images.shape[1], 1).repeat(side // images.shape[1], 2)


def _quadrant(x: Array, number: Array) -> Array:
    half = x.shape[1] // 2
    return lax.dynamic_slice(x, (0, number // 2 * half, number % 2 * half, 0), (len(x), half, half, x.shape[3]))


class _Halving(nn.Module):
    features: int
    antialias: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = blurred(x) if self.antialias else x
        main = lrelu(Conv(self.features, 4, 2, name="conv1")(x))
        main = lrelu(Conv(self.features, 3, name="conv2")(main))
        return main + lrelu(Conv(self.features, name="shortcut")(in_cells(x, x.shape[1] // 2).mean(3)))


class _ShapeBranch(nn.Module):
    heads: int
    antialias: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = Attention(self.heads, name="attention32")(Conv(64, 3, name="stem")(_resized(images, _SHAPE_SIDE)))
        x = Attention(self.heads, name="attention16")(_Halving(32, self.antialias, name="block16")(x))
        return Conv(1, 4, padding=0, name="out")(in_cells(x, 4).mean(3))


class Discriminator(nn.Module):
    widest: int
    attention: tuple[int, ...]  # The sides at which it is applied.
    heads: int
    antialias: bool
    logit_side: int  # 1 or 5.

    @nn.compact
    def __call__(self, images: Array) -> Verdict:
        x, maps, smooth = images, {}, blurred if self.antialias else lambda x: x
        while (side := x.shape[1] // 2) >= _LARGEST_RESIDUAL:
            features = width_at(side, self.widest) if side == _LARGEST_RESIDUAL else x.shape[-1]
            x = lrelu(Conv(features, 4, 2, name=f"conv{side}")(smooth(x)))
        while (side := x.shape[1] // 2) >= 8:
            if x.shape[1] in self.attention:
                x = Attention(self.heads, name=f"attention{x.shape[1]}")(x)
            x = maps[side] = _Halving(width_at(side, self.widest), self.antialias, name=f"block{side}")(x)
        if self.logit_side == 5:
            x = Conv(x.shape[-1], name="head")(x)
        else:
            x = Conv(x.shape[-1], 3, 2, name="head")(smooth(x))
        main = Conv(1, 4, padding=0, name="out")(lrelu(x))
        shape = _ShapeBranch(self.heads, self.antialias, name="shape")(images)
        return Verdict(main.reshape(len(x), -1).astype(jnp.float32), shape[:, 0, 0].astype(jnp.float32), maps)


class Decoders(nn.Module):
    """They keep the discriminator's maps informative, by restoring real images from them."""

    @nn.compact
    def __call__(self, images: Array, maps: dict[int, Array], quadrant: Array) -> Array:
        """The mean squared error of the whole image and, for large ones, that of one quadrant added."""
        error = self._error("whole", maps[8], images)
        if images.shape[1] >= _QUADRANTS_FROM:
            error += self._error("quadrant", _quadrant(maps[16], quadrant), _quadrant(images, quadrant))
        return error

    def _error(self, name: str, x: Array, images: Array) -> Array:
        for stage in range(4):
            x = nn.glu(DoublingConv(x.shape[-1] if stage < 3 else 2 * images.shape[-1], name=f"{name}.{stage}")(x))
        return jnp.square(x.astype(jnp.float32) - _resized(images, x.shape[1])).mean()
