"""The layers that the generator and the discriminator share. Feature maps are (B, H, W, C)."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn import layers
from jaxtrain.nn.conv import matmul

_HE_INIT = nn.initializers.variance_scaling(2, "fan_in", "normal")
_HEAD_WIDTH = 64
Conv = partial(layers.Conv, kernel_init=_HE_INIT)
DoublingConv = partial(layers.DoublingConv, kernel_init=_HE_INIT)
leaky_relu = partial(nn.leaky_relu, negative_slope=0.1)


def channels_at(side: int, max_channels: int) -> int:
    """Returns the number of channels at a resolution. It halves whenever the side doubles."""
    return min(4096 // side, max_channels)


def blur(x: Array) -> Array:
    """Filters both spatial axes with [1, 2, 1] / 4, with reflection padding."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    x = (x[:, :-2] + x[:, 2:]) / 4 + x[:, 1:-1] / 2
    return (x[:, :, :-2] + x[:, :, 2:]) / 4 + x[:, :, 1:-1] / 2


def pooling_windows(x: Array, side: int) -> Array:
    """Returns a square map's windows (B, side, side, positions, C). Reducing axis 3 pools it to that side."""
    window = x.shape[1] // side
    windows = x.reshape(len(x), side, window, side, window, -1).swapaxes(2, 3)
    return windows.reshape(len(x), side, side, window**2, -1)


def float32_softmax(x: Array, axis: int) -> Array:
    """Computes a softmax in float32, and returns it in the input's dtype."""
    return nn.softmax(x.astype(jnp.float32), axis).astype(x.dtype)


class Attention(nn.Module):
    """Residual linear attention (Shen et al., 2020), scaled by a learned gain that starts small."""

    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch_size, _, _, channels = x.shape
        inner_width = self.heads * _HEAD_WIDTH
        qkv_kernel = self.param("qkv.kernel", _HE_INIT, (1, 1, channels, 3 * inner_width)).astype(x.dtype)
        out_kernel = self.param("out.kernel", _HE_INIT, (1, 1, inner_width, channels)).astype(x.dtype)
        bias = layers.fan_in_bias(self, out_kernel)
        gain = self.param("gain", nn.initializers.constant(1e-3), ())
        query_kernel, key_kernel, value_kernel = jnp.split(qkv_kernel[0, 0], 3, axis=1)

        tokens = x.reshape(batch_size, -1, channels)
        queries = float32_softmax(matmul(tokens, query_kernel).reshape(batch_size, -1, self.heads, _HEAD_WIDTH), -1)
        keys = float32_softmax(matmul(tokens, key_kernel), 1)
        # The keys pool the tokens first, so the value and output projections act on 64 rows a head, not every position.
        pooled = jnp.einsum("bnd,bnc->bdc", keys, tokens)
        context = jnp.einsum(
            "bhdc,che,heo->bhdo",
            pooled.reshape(batch_size, self.heads, _HEAD_WIDTH, channels),
            value_kernel.reshape(channels, self.heads, _HEAD_WIDTH),
            out_kernel.reshape(self.heads, _HEAD_WIDTH, channels),
        )
        attended = queries.reshape(batch_size, -1, inner_width) @ context.reshape(batch_size, inner_width, channels)
        return x + gain.astype(x.dtype) * (attended.reshape(x.shape) + bias.astype(x.dtype))
