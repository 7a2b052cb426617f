"""Modulated deformable convolution (Zhu et al., 2019), as in DCNv2 and torchvision."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.conv import conv2d, einsum_to_float32
from jaxtrain.nn.layers import TORCH_DEFAULT
from jaxtrain.nn.warp import bilinear_corners, blend_corners

_TAPS = 3 * 3


@jax.jit
def deformable_conv(x: Array, offsets: Array, mask: Array, kernel: Array) -> Array:
    """Convolves x (B, H, W, C) with a kernel (k, k, C, O) whose taps are shifted and scaled at each position.

    `offsets` is (B, H, W, k * k, 2), as y and x, and `mask` is (B, H, W, k * k). The result is (B, H, W, O). The taps
    are computed one at a time, and none of their samples is saved for the backward pass.
    """
    batch, height, width, channels = x.shape
    size = len(kernel)
    window_corners = jnp.stack(jnp.indices((height, width)), -1) - size // 2
    pixels = x.reshape(-1, channels)

    @partial(jax.checkpoint, prevent_cse=False)
    def add_tap(total: Array, tap: tuple[Array, Array, Array, Array]) -> tuple[Array, None]:
        position, offset, modulation, tap_kernel = tap
        indices, weights = bilinear_corners(window_corners + position + offset.astype(jnp.float32), height, width)
        samples = blend_corners(pixels, indices, weights * modulation).astype(x.dtype)
        return total + einsum_to_float32("...c,co->...o", samples, tap_kernel), None

    positions = jnp.stack(jnp.indices((size, size)), -1).reshape(-1, 2)
    taps = positions, jnp.moveaxis(offsets, 3, 0), jnp.moveaxis(mask, 3, 0), lax.collapse(kernel, 0, 2)
    total, _ = lax.scan(add_tap, jnp.zeros((len(pixels), kernel.shape[-1])), taps)
    return total.astype(x.dtype).reshape(batch, height, width, -1)


class DeformableConv(nn.Module):
    """A 3x3 deformable convolution from (B, H, W, C) to (B, H, W, features), which predicts its own offsets and mask.

    At initialisation the offsets are 0 and the mask is 1/2.
    """

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def make_parameters(prefix: str, init: nn.initializers.Initializer, features: int) -> tuple[Array, Array]:
            kernel = self.param(f"{prefix}kernel", init, (3, 3, x.shape[-1], features))
            return kernel.astype(x.dtype), self.param(f"{prefix}bias", nn.initializers.zeros, (features,))

        offset_kernel, offset_bias = make_parameters("conv_offset_mask.", nn.initializers.zeros, 3 * _TAPS)
        offsets, mask_logits = jnp.split(conv2d(x, offset_kernel) + offset_bias, [2 * _TAPS], axis=-1)
        kernel, bias = make_parameters("", TORCH_DEFAULT, self.features)
        offsets = offsets.reshape(*mask_logits.shape, 2)
        return deformable_conv(x, offsets, nn.sigmoid(mask_logits), kernel) + bias.astype(x.dtype)
