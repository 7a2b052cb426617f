"""Linear and convolution layers with PyTorch's padding and initialisation, and per-example dropout.

Parameters are float32, and are cast to the dtype of the input for mixed precision.
"""

import math
import zlib
from contextlib import AbstractContextManager
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import Initializer

from jaxtrain.nn.conv import conv2d, matmul

TORCH_DEFAULT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def exact_products() -> AbstractContextManager:
    """Keeps the enclosed products of float32 arrays in float32 under `precision=tf32` too."""
    return jax.default_matmul_precision("highest")


def uniform(bound: float) -> Initializer:
    """Returns an initialiser that is uniform in ±`bound`."""
    return partial(jax.random.uniform, minval=-bound, maxval=bound)


def fan_in_bias(module: nn.Module, kernel: Array, init: Initializer | None = None) -> Array:
    """Declares the module's `bias` (O,) for a kernel (..., O). By default it is uniform in ±1/sqrt(fan-in)."""
    fan_in = math.prod(kernel.shape[:-1])
    return module.param("bias", init or uniform(fan_in**-0.5), kernel.shape[-1:])


class Linear(nn.Module):
    """A fully connected layer from (..., C) to (..., features)."""

    features: int
    kernel_init: Initializer = nn.initializers.xavier_uniform()
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        return matmul(x, kernel.astype(x.dtype)) + fan_in_bias(self, kernel, self.bias_init).astype(x.dtype)


class Conv(nn.Module):
    """A 2D convolution from (B, H, W, C) to, by default, (B, ceil(H / stride), ceil(W / stride), features)."""

    features: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    depthwise: bool = False
    use_bias: bool = True
    kernel_init: Initializer = nn.initializers.xavier_uniform()
    padding: int | None = None  # The number of zeros on each edge. The default keeps the size at stride 1.
    bias_init: Initializer | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        in_features = 1 if self.depthwise else x.shape[-1]
        kernel = self.param("kernel", self.kernel_init, (self.size, self.size, in_features, self.features))
        y = conv2d(
            x,
            kernel.astype(x.dtype),
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            depthwise=self.depthwise,
        )
        if self.use_bias:
            y += fan_in_bias(self, kernel, self.bias_init).astype(x.dtype)
        return y


def _depth_to_space(blocks: Array, size: int) -> Array:
    """Rearranges (B, H, W, size * size * C) into (B, size * H, size * W, C)."""
    batch, height, width, _ = blocks.shape
    rows = blocks.reshape(batch, height, width, size, -1).swapaxes(2, 3)
    return rows.reshape(batch, size * height, size * width, -1)


def _interleave_phases(blocks: Array) -> Array:
    """Rearranges (B, H + 1, W + 1, 4 * C), the 2x2 outputs between each 2x2 inputs, into (B, 2H, 2W, C)."""
    return _depth_to_space(blocks, 2)[:, 1:-1, 1:-1]


class Expand(nn.Module):
    """A transposed convolution whose stride equals its size, from (B, H, W, C) to (B, size * H, size * W, features)."""

    features: int
    size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # The output axis precedes the input axis, which gives PyTorch's fan-in, and its layout on export.
        kernel = self.param("kernel", TORCH_DEFAULT, (self.size, self.size, self.features, x.shape[-1]))
        bias = self.param("bias", uniform(math.prod(kernel.shape[:-1]) ** -0.5), (self.features,))
        blocks = matmul(x, kernel.reshape(-1, x.shape[-1]).T.astype(x.dtype))
        return _depth_to_space(blocks, self.size) + bias.astype(x.dtype)


def _fold_upsampling_into_taps(taps: Array) -> Array:
    """Converts the three taps (3, ...) on an upsampled axis to (2 inputs, 2 output phases, ...) on the original one."""
    first, middle, last = taps
    return jnp.stack([jnp.stack([first + middle, first]), jnp.stack([last, middle + last])])


class DoublingConv(nn.Module):
    """Nearest-neighbour upsampling by 2 and a 3x3 `Conv`, with the same parameters and four ninths of the work.

    Each output depends on only 2x2 inputs, so one 2x2 convolution of the small map gives all four output phases.
    """

    features: int
    kernel_init: Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (3, 3, x.shape[-1], self.features))
        rows_folded = _fold_upsampling_into_taps(kernel)
        both_folded = _fold_upsampling_into_taps(jnp.moveaxis(rows_folded, 2, 0))
        phase_kernel = jnp.einsum("xbyaio->yxiabo", both_folded).reshape(2, 2, x.shape[-1], -1)
        blocks = conv2d(x, phase_kernel.astype(x.dtype), padding=1)
        return _interleave_phases(blocks) + fan_in_bias(self, kernel).astype(x.dtype)


def _phase_kernel(kernel: Array) -> Array:
    """Converts a stride-2 transposed kernel (4, 4, O, C) to a kernel (2, 2, C, 4 * O) that gives all four phases."""
    by_phase = jnp.einsum("yaxboi->yxiabo", kernel.reshape(2, 2, 2, 2, *kernel.shape[2:]))
    return by_phase[::-1, ::-1].reshape(2, 2, kernel.shape[3], -1)


class TransposedConv(nn.Module):
    """PyTorch's `ConvTranspose2d` of size 4, stride 2 and padding 1, from (B, H, W, C) to (B, 2H, 2W, features)."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (4, 4, self.features, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        blocks = conv2d(x, _phase_kernel(kernel).astype(x.dtype), padding=1)
        return _interleave_phases(blocks) + bias.astype(x.dtype)


class ChannelUpsampling(nn.Module):
    """A depthwise `TransposedConv` without a bias, from (B, H, W, C) to (B, 2H, 2W, C), initialised to be bilinear."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        _, height, width, channels = x.shape
        bilinear = jnp.array([0.25, 0.75, 0.75, 0.25])
        kernel = self.param("kernel", lambda _: jnp.tile(jnp.outer(bilinear, bilinear)[..., None, None], channels))
        taps = _phase_kernel(kernel).swapaxes(2, 3).astype(x.dtype)
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        terms = [padded[:, i : i + height + 1, j : j + width + 1, None] * taps[i, j] for i in (0, 1) for j in (0, 1)]
        return _interleave_phases(lax.collapse(sum(terms[1:], terms[0]), 3))


class Dropout(nn.Module):
    """Dropout that draws from one key per example, so that it does not depend on how a batch is sharded.

    One draw serves all positions along `shared_axes`. For (B, H, W, C), (1, 2) drops whole channels, and (1, 2, 3) is
    stochastic depth. Each module derives its random stream from its path, so renaming one changes a resumed run.
    """

    rate: float
    shared_axes: tuple[int, ...] = ()

    def __call__(self, x: Array, keys: Array | None) -> Array:
        """Applies dropout to x (B, ...) with the random `keys` (B,). Without keys, it returns x."""
        if keys is None or self.rate == 0:
            return x
        mask_shape = [1 if axis in self.shared_axes else x.shape[axis] for axis in range(1, x.ndim)]
        stream = jnp.uint32(zlib.crc32(".".join(self.path).encode()))

        def draw_mask(key: Array) -> Array:
            return jax.random.bernoulli(jax.random.fold_in(key, stream), 1 - self.rate, mask_shape)

        return x * (jax.vmap(draw_mask)(keys) / (1 - self.rate)).astype(x.dtype)
