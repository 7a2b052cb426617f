"""Linear and convolution layers with PyTorch's padding and initialisation, and per-example dropout."""

import math
import zlib
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import Initializer

from jaxtrain.nn.conv import conv2d, matmul

TORCH_DEFAULT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def uniform(bound: float) -> Initializer:
    return partial(jax.random.uniform, minval=-bound, maxval=bound)


def fan_in_bias(module: nn.Module, kernel: Array, init: Initializer | None = None) -> Array:
    """The `bias` parameter that goes with a kernel (..., O), by default uniform in ±1/sqrt(fan-in)."""
    return module.param("bias", init or uniform(math.prod(kernel.shape[:-1]) ** -0.5), kernel.shape[-1:])


class Linear(nn.Module):
    """(..., C) -> (..., features)."""

    features: int
    kernel_init: Initializer = nn.initializers.xavier_uniform()
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        return matmul(x, kernel.astype(x.dtype)) + fan_in_bias(self, kernel, self.bias_init).astype(x.dtype)


class Conv(nn.Module):
    """(B, H, W, C) -> (B, ceil(H / stride), ceil(W / stride), features)."""

    features: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    depthwise: bool = False
    use_bias: bool = True
    kernel_init: Initializer = nn.initializers.xavier_uniform()
    padding: int | None = None  # On each side, if not the amount that keeps the size.
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs = 1 if self.depthwise else x.shape[-1]
        kernel = self.param("kernel", self.kernel_init, (self.size, self.size, inputs, self.features))
        y = conv2d(
            x,
            kernel.astype(x.dtype),
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            depthwise=self.depthwise,
        )
        return y + fan_in_bias(self, kernel, self.bias_init).astype(x.dtype) if self.use_bias else y


def _unfolded(blocks: Array, size: int) -> Array:
    """(B, H, W, size * size * C) -> (B, size * H, size * W, C)."""
    batch, height, width, _ = blocks.shape
    return blocks.reshape(batch, height, width, size, -1).swapaxes(2, 3).reshape(batch, size * height, size * width, -1)


class Expand(nn.Module):
    """A transposed convolution whose stride is its size: (B, H, W, C) -> (B, size * H, size * W, features)."""

    features: int
    size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # Outputs before inputs, which gives PyTorch's layout on export, and its fan-in.
        kernel = self.param("kernel", TORCH_DEFAULT, (self.size, self.size, self.features, x.shape[-1]))
        bias = self.param("bias", uniform(math.prod(kernel.shape[:-1]) ** -0.5), (self.features,))
        return _unfolded(matmul(x, kernel.reshape(-1, x.shape[-1]).T.astype(x.dtype)), self.size) + bias.astype(x.dtype)


class DoublingConv(nn.Module):
    """Nearest upsampling by two and a 3x3 `Conv`, with that one's parameters and four ninths of its work.

    Each output sees only 2x2 inputs, so one 2x2 convolution of the small map gives all four kinds of output pixel.
    """

    features: int
    kernel_init: Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (3, 3, x.shape[-1], self.features))

        def by_parity(taps: Array) -> Array:
            """(3, ...) -> (which input, whether the output is even, ...)."""
            first, middle, last = taps
            return jnp.stack([jnp.stack([first + middle, first]), jnp.stack([last, middle + last])])

        folded = jnp.einsum("xbyaio->yxiabo", by_parity(jnp.moveaxis(by_parity(kernel), 2, 0)))
        blocks = conv2d(x, folded.reshape(2, 2, x.shape[-1], -1).astype(x.dtype), padding=1)
        return _unfolded(blocks, 2)[:, 1:-1, 1:-1] + fan_in_bias(self, kernel).astype(x.dtype)


def _by_parity(kernel: Array) -> Array:
    """A transposed kernel (4, 4, O, C) as (2, 2, C, 4 * O): from 2x2 inputs to the 2x2 outputs between them."""
    return jnp.einsum("yaxboi->yxiabo", kernel.reshape(2, 2, 2, 2, *kernel.shape[2:]))[::-1, ::-1].reshape(
        2, 2, kernel.shape[3], -1
    )


class TransposedConv(nn.Module):
    """PyTorch's of size 4, stride 2 and padding 1: (B, H, W, C) -> (B, 2H, 2W, features)."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (4, 4, self.features, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        blocks = conv2d(x, _by_parity(kernel).astype(x.dtype), padding=1)
        return _unfolded(blocks, 2)[:, 1:-1, 1:-1] + bias.astype(x.dtype)


class ChannelUpsampling(nn.Module):
    """A `TransposedConv` of each channel on its own, with no bias. It starts as bilinear upsampling."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        (_, height, width, channels), tent = x.shape, jnp.array([0.25, 0.75, 0.75, 0.25])
        kernel = self.param("kernel", lambda _: jnp.tile(jnp.outer(tent, tent)[..., None, None], channels))
        taps, padded = _by_parity(kernel).swapaxes(2, 3).astype(x.dtype), jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        parts = [padded[:, i : i + height + 1, j : j + width + 1, None] * taps[i, j] for i in (0, 1) for j in (0, 1)]
        return _unfolded(lax.collapse(sum(parts[1:], parts[0]), 3), 2)[:, 1:-1, 1:-1]


class Dropout(nn.Module):
    """Dropout that draws from one key per example, so that it does not depend on how a batch is split.

    One draw serves all positions along `shared_axes`: for (B, H, W, C), (1, 2) drops channels and (1, 2, 3) drops
    the whole path. Each module derives its own stream from its name.
    """

    rate: float
    shared_axes: tuple[int, ...] = ()

    def __call__(self, x: Array, keys: Array | None) -> Array:
        """x: (B, ...); keys: (B,), or None to keep everything."""
        if keys is None or self.rate == 0:
            return x
        shape = [1 if axis in self.shared_axes else x.shape[axis] for axis in range(1, x.ndim)]
        stream = jnp.uint32(zlib.crc32(".".join(self.path).encode()))
        keep = jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, stream), 1 - self.rate, shape))(keys)
        return x * (keep / (1 - self.rate)).astype(x.dtype)
