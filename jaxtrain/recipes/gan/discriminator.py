"""The discriminator, whose logits are low for real images, and the decoders that regularise it."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.recipes.gan.blocks import Attention, Conv, DoublingConv, blur, channels_at, leaky_relu, pooling_windows

_MAX_RESIDUAL_SIDE = 256  # Plain strided convolutions bring larger images down to this side.
_LAST_SIDE = 8  # The side of the last residual block's output.
_SHAPE_BRANCH_SIDE = 32
_MIN_QUADRANT_SIDE = 512  # Images of this side and larger also get a quadrant reconstructed.
_DECODER_STAGES = 4


class DiscriminatorOutput(NamedTuple):
    logits: Array  # (B, 1) or (B, 25), float32.
    shape_logit: Array  # (B, 1), float32.
    maps: dict[int, Array]  # The residual blocks' outputs, by their side.


def _resize_nearest(images: Array, side: int) -> Array:
    """Resizes square images between powers of two, as PyTorch's `nearest` does."""
    if images.shape[1] >= side:
        stride = images.shape[1] // side
        return images[:, ::stride, ::stride]
    repeats = side // images.shape[1]
    return images.repeat(repeats, 1).repeat(repeats, 2)


def _crop_quadrant(x: Array, quadrant: Array) -> Array:
    """Returns one quadrant of square maps (B, S, S, C). They are numbered from 0 to 3 in reading order."""
    half = x.shape[1] // 2
    top = quadrant // 2 * half
    left = quadrant % 2 * half
    return lax.dynamic_slice(x, (0, top, left, 0), (len(x), half, half, x.shape[3]))


class _DownBlock(nn.Module):
    """A residual block that halves the resolution."""

    features: int
    antialias: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.antialias:
            x = blur(x)
        main = leaky_relu(Conv(self.features, 4, 2, name="conv1")(x))
        main = leaky_relu(Conv(self.features, 3, name="conv2")(main))
        pooled = pooling_windows(x, x.shape[1] // 2).mean(3)
        return main + leaky_relu(Conv(self.features, name="shortcut")(pooled))


class _ShapeBranch(nn.Module):
    """A second, small discriminator that sees the image at 32x32 and gives one logit (B, 1, 1, 1)."""

    heads: int
    antialias: bool

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = Conv(64, 3, name="stem")(_resize_nearest(images, _SHAPE_BRANCH_SIDE))
        x = Attention(self.heads, name="attention32")(x)
        x = _DownBlock(32, self.antialias, name="block16")(x)
        x = Attention(self.heads, name="attention16")(x)
        return Conv(1, 4, padding=0, name="out")(pooling_windows(x, 4).mean(3))


class Discriminator(nn.Module):
    """A residual network from images (B, S, S, C) to logits. Its fields are explained in the config's `model`."""

    widest: int
    attention: tuple[int, ...]
    heads: int
    antialias: bool
    logit_side: int

    @nn.compact
    def __call__(self, images: Array) -> DiscriminatorOutput:
        x = images
        while x.shape[1] > _MAX_RESIDUAL_SIDE:
            side = x.shape[1] // 2
            features = channels_at(side, self.widest) if side == _MAX_RESIDUAL_SIDE else x.shape[-1]
            x = leaky_relu(Conv(features, 4, 2, name=f"conv{side}")(self._maybe_blur(x)))

        maps = {}
        while x.shape[1] > _LAST_SIDE:
            if x.shape[1] in self.attention:
                x = Attention(self.heads, name=f"attention{x.shape[1]}")(x)
            side = x.shape[1] // 2
            x = _DownBlock(channels_at(side, self.widest), self.antialias, name=f"block{side}")(x)
            maps[side] = x

        if self.logit_side == 5:
            x = Conv(x.shape[-1], name="head")(x)
        else:
            x = Conv(x.shape[-1], 3, 2, name="head")(self._maybe_blur(x))
        logits = Conv(1, 4, padding=0, name="out")(leaky_relu(x))
        shape_logit = _ShapeBranch(self.heads, self.antialias, name="shape")(images)
        return DiscriminatorOutput(
            logits.reshape(len(x), -1).astype(jnp.float32), shape_logit[:, 0, 0].astype(jnp.float32), maps
        )

    def _maybe_blur(self, x: Array) -> Array:
        return blur(x) if self.antialias else x


class Decoders(nn.Module):
    """Small decoders that reconstruct real images from the discriminator's maps, as a self-supervised loss."""

    @nn.compact
    def __call__(self, images: Array, maps: dict[int, Array], quadrant: Array) -> Array:
        """Returns the mean squared error of the whole images plus, for large images, that of one quadrant."""
        error = self._decoding_error("whole", maps[8], images)
        if images.shape[1] >= _MIN_QUADRANT_SIDE:
            map_quadrant = _crop_quadrant(maps[16], quadrant)
            error += self._decoding_error("quadrant", map_quadrant, _crop_quadrant(images, quadrant))
        return error

    def _decoding_error(self, name: str, x: Array, images: Array) -> Array:
        for stage in range(_DECODER_STAGES):
            is_last = stage == _DECODER_STAGES - 1
            features = 2 * images.shape[-1] if is_last else x.shape[-1]  # The GLU halves them.
            x = nn.glu(DoublingConv(features, name=f"{name}.{stage}")(x))
        return jnp.square(x.astype(jnp.float32) - _resize_nearest(images, x.shape[1])).mean()
