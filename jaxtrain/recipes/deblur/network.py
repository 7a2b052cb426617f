"""PVDNet (Son et al., 2021), with the original's tensor names. Images are in [-1, 1]."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxtrain.nn.activations import relu
from jaxtrain.nn.layers import Conv, TransposedConv
from jaxtrain.nn.resize import pad_to_multiple
from jaxtrain.recipes.deblur.pixel_volume import to_grey

_Conv = partial(Conv, bias_init=nn.initializers.zeros)
_DIFFERENCE_GAIN = 4  # Scales differences between images to about the magnitude of the images themselves.
_STRIDE = 4  # The residual blocks run at a quarter of the resolution.


class PVDNet(nn.Module):
    """An encoder-decoder that predicts a residual for the current frame. `configs/deblur.py` explains its fields."""

    width: int = 64
    deep_width: int = 128
    blocks: int = 12
    differences: bool = False
    aligned: bool = False
    start_neutral: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, volume: Array, blurry: Array) -> Array:
        """Returns the restored current frame, float32 (B, H, W, 3).

        `volume` is the pixel volume (B, H, W, 25), and `blurry` the previous, current and next frame (B, 3, H, W, 3).
        """
        previous, current, following = jnp.unstack(blurry, axis=1)
        frames = jnp.concatenate([current, previous, following], -1)
        if self.differences:
            brightness = jnp.tile(_local_mean(current, 7), 3)
            volume = _DIFFERENCE_GAIN * (volume - to_grey(current)[..., None])
            frames = _DIFFERENCE_GAIN * (frames - brightness)
        if self.aligned:
            cues = [_neighbour_cues(current, previous), _neighbour_cues(current, following)]
            frames = jnp.concatenate([frames, *cues], -1)
        volume = pad_to_multiple(volume.astype(self.dtype), _STRIDE)
        frames = pad_to_multiple(frames.astype(self.dtype), _STRIDE)
        features = self._encode_and_decode(volume, frames)

        # An aligned network has two more output channels, which are the blending weights of the two neighbours.
        channels = 5 if self.aligned else 3
        kernel_init = nn.initializers.zeros if self.start_neutral else nn.initializers.xavier_uniform()
        height, width = current.shape[1:3]
        output = _Conv(channels, 5, kernel_init=kernel_init, name="end")(features)[:, :height, :width]
        if not self.aligned:
            return current + output
        residual = output[..., :3]
        blend = output[..., 3:4] * (previous - current) + output[..., 4:] * (following - current)
        return current + (residual + _DIFFERENCE_GAIN * blend)

    def _encode_and_decode(self, volume: Array, frames: Array) -> Array:
        """Returns features (B, H, W, width) at the resolution of the inputs."""
        volume_features = _two_convs(volume, "PV_dec", self.width)
        frame_features = _two_convs(frames, "img_dec", self.width // 2)
        full = _Conv(self.width, 5, name="d0")(jnp.concatenate([volume_features, frame_features], -1))
        x = relu(_Conv(self.width, 5, 2, name="d1.0")(full))
        half = _Conv(self.width, 5, name="d1.2")(x)
        x = relu(_Conv(2 * self.width, 5, 2, name="temp.0")(half))
        quarter = relu(_Conv(self.deep_width, 5, name="temp.2")(x))

        x = quarter
        for block in range(self.blocks):
            x += _two_convs(x, f"RBs.{block}", self.deep_width)
        x = relu(_Conv(self.deep_width, 3, name="RB_end.0")(x)) + quarter

        for name, skip in (("dconv1", half), ("dconv2", full)):
            x = relu(TransposedConv(self.width, name=name)(x) + skip)
            x = relu(_Conv(self.width, 5, name=f"{name}_end.1")(x))
        return x


def _two_convs(x: Array, name: str, width: int) -> Array:
    x = relu(_Conv(width, 3, name=f"{name}.0")(x))
    return relu(_Conv(width, 3, name=f"{name}.2")(x))


def _local_mean(images: Array, side: int) -> Array:
    """Returns the mean over a square window round each pixel of (B, H, W, C), with the edges repeated."""
    margin = (side // 2, side // 2)
    return nn.avg_pool(jnp.pad(images, [(0, 0), margin, margin, (0, 0)], "edge"), (side, side))


def _log_local_rms(images: Array) -> Array:
    return jnp.log(_local_mean(images**2, 9) + 1e-5) / 2


def _neighbour_cues(current: Array, neighbour: Array) -> Array:
    """Returns two channels (B, H, W, 2): how much sharper a warped neighbour is, and how badly it is aligned.

    They are computed here because a narrow network is slow to learn such quadratic features by itself.
    """
    current_grey = to_grey(current)[..., None]
    neighbour_grey = to_grey(neighbour)[..., None]
    current_detail = _log_local_rms(current_grey - _local_mean(current_grey, 3))
    neighbour_detail = _log_local_rms(neighbour_grey - _local_mean(neighbour_grey, 3))
    extra_sharpness = neighbour_detail - current_detail
    misalignment = (_log_local_rms(neighbour_grey - current_grey) - current_detail) / 2
    return jnp.concatenate([extra_sharpness, misalignment], -1)
