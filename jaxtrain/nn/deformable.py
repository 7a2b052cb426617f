"""Modulated deformable convolution (Zhu et al., 2019), as in DCNv2 and torchvision."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.conv import conv2d
from jaxtrain.nn.layers import TORCH_DEFAULT
from jaxtrain.nn.warp import blended, corners


@jax.jit
def deformable_conv(x: Array, offsets: Array, mask: Array, kernel: Array) -> Array:
    """x: (B, H, W, C); offsets: (B, H, W, k * k, 2) as y, x; mask: (B, H, W, k * k); kernel: (k, k, C, O).

    It takes one kernel position at a time, and keeps none of their samples for the backward pass.
    """
    (batch, height, width, channels), size = x.shape, len(kernel)
    places = jnp.stack(jnp.indices((height, width)), -1) - size // 2
    flat = x.reshape(-1, channels)

    @partial(jax.checkpoint, prevent_cse=False)
    def add(total: Array, tap: tuple[Array, Array, Array, Array]) -> tuple[Array, None]:
        place, offset, gain, weights = tap
        rows, shares = corners(places + place + offset.astype(jnp.float32), height, width)
        sample = blended(flat, rows, shares * gain).astype(x.dtype)
        return total + jnp.matmul(sample, weights, preferred_element_type=jnp.float32), None

    positions = jnp.stack(jnp.indices((size, size)), -1).reshape(-1, 2)
    taps = positions, jnp.moveaxis(offsets, 3, 0), jnp.moveaxis(mask, 3, 0), lax.collapse(kernel, 0, 2)
    total, _ = lax.scan(add, jnp.zeros((len(flat), kernel.shape[-1])), taps)
    return total.astype(x.dtype).reshape(batch, height, width, -1)


class DeformableConv(nn.Module):
    """3x3, (B, H, W, C) -> (B, H, W, features). It starts as a plain convolution of half the input."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def kernel_and_bias(prefix: str, init: nn.initializers.Initializer, features: int) -> tuple[Array, Array]:
            kernel = self.param(f"{prefix}kernel", init, (3, 3, x.shape[-1], features))
            return kernel.astype(x.dtype), self.param(f"{prefix}bias", nn.initializers.zeros, (features,))

        kernel, bias = kernel_and_bias("conv_offset_mask.", nn.initializers.zeros, 27)
        offsets, gates = jnp.split(conv2d(x, kernel) + bias, [18], axis=-1)
        kernel, bias = kernel_and_bias("", TORCH_DEFAULT, self.features)
        return deformable_conv(x, offsets.reshape(*gates.shape, 2), nn.sigmoid(gates), kernel) + bias.astype(x.dtype)
