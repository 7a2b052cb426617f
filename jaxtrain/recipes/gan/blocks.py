"""What the generator and the discriminator are both made of. Maps are (B, H, W, C)."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxtrain.nn import layers
from jaxtrain.nn.conv import matmul

_HE = nn.initializers.variance_scaling(2, "fan_in", "normal")
_HEAD_WIDTH = 64
Conv = partial(layers.Conv, kernel_init=_HE)
DoublingConv = partial(layers.DoublingConv, kernel_init=_HE)
lrelu = partial(nn.leaky_relu, negative_slope=0.1)


def width_at(side: int, widest: int) -> int:
    return min(4096 // side, widest)


def blurred(x: Array) -> Array:
    """By [1, 2, 1] along both axes."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    x = (x[:, :-2] + x[:, 2:]) / 4 + x[:, 1:-1] / 2
    return (x[:, :, :-2] + x[:, :, 2:]) / 4 + x[:, :, 1:-1] / 2


def in_cells(x: Array, side: int) -> Array:
    """(B, side, side, positions in a cell, C), for pooling to that side."""
    cell = x.shape[1] // side
    return x.reshape(len(x), side, cell, side, cell, -1).swapaxes(2, 3).reshape(len(x), side, side, cell**2, -1)


def softmax(x: Array, axis: int) -> Array:
    return nn.softmax(x.astype(jnp.float32), axis).astype(x.dtype)


class Attention(nn.Module):
    """Adds a small learned multiple of linear attention (Shen et al., 2020) to its input."""

    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, width, inner = len(x), x.shape[-1], self.heads * _HEAD_WIDTH
        inputs = self.param("qkv.kernel", _HE, (1, 1, width, 3 * inner)).astype(x.dtype)
        output = self.param("out.kernel", _HE, (1, 1, inner, width)).astype(x.dtype)
        bias, gain = layers.fan_in_bias(self, output), self.param("gain", nn.initializers.constant(1e-3), ())
        to_queries, to_keys, to_values = jnp.split(inputs[0, 0], 3, axis=1)

        tokens = x.reshape(batch, -1, width)
        queries = softmax(matmul(tokens, to_queries).reshape(batch, -1, self.heads, _HEAD_WIDTH), -1)
        # The keys pool the tokens first, so that both other projections act on 64 rows a head, not on every position.
        pooled = jnp.einsum("bnd,bnc->bdc", softmax(matmul(tokens, to_keys), 1), tokens)
        answers = jnp.einsum(
            "bhdc,che,heo->bhdo",
            pooled.reshape(batch, self.heads, _HEAD_WIDTH, width),
            to_values.reshape(width, self.heads, _HEAD_WIDTH),
            output.reshape(self.heads, _HEAD_WIDTH, width),
        )
        attended = queries.reshape(batch, -1, inner) @ answers.reshape(batch, inner, width)
        return x + gain.astype(x.dtype) * (attended.reshape(x.shape) + bias.astype(x.dtype))
