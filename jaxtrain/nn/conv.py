"""A 2D convolution that is fast on every platform.

XLA's CPU backend has no fast depthwise convolution, and its convolution gradients lose their fast path inside
`scan`. Both cost a factor of 10 to 50, so on a CPU they are spelled out here. GPUs and TPUs get the plain operation.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.fusion import computed_once

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_NARROW = 64  # With fewer input channels, one matrix product per kernel position is too thin to be fast.
_IN_CACHE = 4  # Examples at a time. All of a large batch at once takes twice as long.


class _Geometry(NamedTuple):
    size: int
    stride: int
    dilation: int
    padding: int
    depthwise: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1


def matmul(x: Array, kernel: Array) -> Array:
    """(..., C) @ (C, O). Flattened first, or the kernel's gradient begins with a slow transposing copy on a CPU."""
    return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)


def conv2d(
    x: Array, kernel: Array, *, stride: int = 1, dilation: int = 1, padding: int | None = None, depthwise: bool = False
) -> Array:
    """Convolves x (B, H, W, C) with a kernel (k, k, C, O), or (k, k, 1, C) if depthwise.

    Both sides get `padding` zeros, by default dilation * (k - 1) / 2 whatever the stride, as in PyTorch.
    Reverse-mode derivatives of any order work; forward mode (`jax.jvp`) does not.
    """
    size = kernel.shape[0]
    padding = dilation * (size - 1) // 2 if padding is None else padding
    if size == 1 and padding == 0 and not depthwise:
        return _pointwise(x, kernel, stride)
    return _conv(x, kernel, _Geometry(size, stride, dilation, padding, depthwise))


@partial(jax.checkpoint, prevent_cse=False, static_argnums=2)  # A `scan` then keeps x, and not a flat copy besides.
def _pointwise(x: Array, kernel: Array, stride: int) -> Array:
    return matmul(x[:, ::stride, ::stride], kernel[0, 0])


def _plain(x: Array, kernel: Array, geometry: _Geometry) -> Array:
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(geometry.stride,) * 2,
        padding=((geometry.padding,) * 2,) * 2,
        rhs_dilation=(geometry.dilation,) * 2,
        dimension_numbers=_LAYOUT,
        feature_group_count=x.shape[3] if geometry.depthwise else 1,
    )


def _pad(x: Array, padding: int) -> Array:
    return jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))


def _tap(padded: Array, index: int | Array, geometry: _Geometry) -> Array:
    """What kernel position `index` (row-major) sees of the padded input: (B, out H, out W, C)."""
    batch, height, width, channels = padded.shape
    row, column = (geometry.dilation * position for position in divmod(index, geometry.size))
    shape = (batch, height - geometry.span + 1, width - geometry.span + 1, channels)
    window = lax.dynamic_slice(padded, (0, row, column, 0), shape, allow_negative_indices=False)
    return lax.slice(window, (0, 0, 0, 0), shape, (1, geometry.stride, geometry.stride, 1))


def _shifted_sum(padded: Array, kernel: Array, geometry: _Geometry) -> Array:
    weights = kernel.astype(jnp.float32).reshape(geometry.size**2, -1)
    wide = padded.astype(jnp.float32)
    taps = [_tap(wide, index, geometry) * weights[index] for index in range(len(weights))]
    total = sum(taps[1:], taps[0]).astype(padded.dtype)
    return computed_once(total) if geometry.size > 3 else total  # Nine taps are cheap enough to fuse and repeat.


def _cpu_input_gradient(sides: tuple[int, ...], geometry: _Geometry, kernel: Array, cotangent: Array) -> Array:
    before = geometry.span - 1 - geometry.padding
    spread = [(out - 1) * geometry.stride + 1 for out in cotangent.shape[1:3]]
    pads = [(before, side + geometry.padding - used) for side, used in zip(sides, spread, strict=True)]
    flipped = kernel[::-1, ::-1]
    if geometry.depthwise:
        gaps = [(0, 0, 0), *((*pad, geometry.stride - 1) for pad in pads), (0, 0, 0)]
        padded = lax.pad(cotangent, jnp.zeros((), cotangent.dtype), gaps)
        return _shifted_sum(padded, flipped, geometry._replace(stride=1))
    return lax.conv_general_dilated(
        cotangent, flipped.swapaxes(2, 3), (1, 1), pads, (geometry.stride,) * 2, (geometry.dilation,) * 2, _LAYOUT
    )


def _correlation(padded: Array, cotangent: Array, geometry: _Geometry) -> Array:
    """The kernel's gradient as a convolution whose channels are the examples."""
    left, right = lax.optimization_barrier((padded.transpose(3, 1, 2, 0), cotangent.transpose(1, 2, 0, 3)))
    strides, dilation = (geometry.dilation,) * 2, (geometry.stride,) * 2
    taps = lax.conv_general_dilated(left, right, strides, "VALID", None, dilation, _LAYOUT)
    return taps[:, : geometry.size, : geometry.size].transpose(1, 2, 0, 3)


def _cpu_kernel_gradient(x: Array, kernel: Array, cotangent: Array, geometry: _Geometry) -> Array:
    """The barriers keep XLA from folding the transposes into an operation, which takes it off its fast path."""
    size, channels, positions = geometry.size, x.shape[3], jnp.arange(geometry.size**2)
    padded, cotangent = _pad(x, geometry.padding).astype(jnp.float32), cotangent.astype(jnp.float32)
    if geometry.depthwise:
        # A product with ones sums faster than a reduction does. A single row of them would be rewritten into one.
        ones = jnp.ones((2, cotangent.size // channels))
        taps = lax.map(lambda i: ones @ (_tap(padded, i, geometry) * cotangent).reshape(-1, channels), positions)[:, 0]
    elif channels < _NARROW and geometry.stride != 2:
        groups = jax.tree.map(lambda x: x.reshape(-1, math.gcd(len(x), _IN_CACHE), *x.shape[1:]), (padded, cotangent))
        taps = lax.map(lambda group: _correlation(group[0], group[1], geometry), groups).sum(0)
    else:
        rows = lax.optimization_barrier(cotangent.reshape(-1, cotangent.shape[3]).T)
        if channels < _NARROW:
            patches = jnp.concatenate([_tap(padded, index, geometry) for index in range(size**2)], axis=-1)
            taps = rows @ patches.reshape(-1, size**2 * channels)
        else:
            taps = lax.map(lambda index: rows @ _tap(padded, index, geometry).reshape(-1, channels), positions)
        taps = lax.optimization_barrier(taps).swapaxes(-1, -2)
    return taps.reshape(kernel.shape).astype(kernel.dtype)


def _of_input_gradient(
    sides: tuple[int, ...], geometry: _Geometry, inputs: tuple[Array, Array], x: Array
) -> tuple[Array, Array]:
    return _cpu_kernel_gradient(x, *inputs, geometry), _conv(x, inputs[0], geometry)


# A gradient penalty differentiates the input's gradient, and XLA's own way to do that is as slow as for the first.
_dense_input_gradient = jax.custom_vjp(_cpu_input_gradient, nondiff_argnums=(0, 1))
_dense_input_gradient.defvjp(lambda *given: (_cpu_input_gradient(*given), given[2:]), _of_input_gradient)


# Jitted so that layers of one shape are traced once.
@partial(jax.jit, static_argnums=2, inline=True)
def _forward(x: Array, kernel: Array, geometry: _Geometry) -> Array:
    if not geometry.depthwise:
        return _plain(x, kernel, geometry)
    return lax.platform_dependent(
        cpu=lambda: _shifted_sum(_pad(x, geometry.padding), kernel, geometry),
        default=lambda: _plain(x, kernel, geometry),
    )


@partial(jax.jit, static_argnums=0, inline=True)
def _backward(geometry: _Geometry, inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    input_gradient: Callable = _cpu_input_gradient if geometry.depthwise else _dense_input_gradient
    return lax.platform_dependent(
        cpu=lambda: (
            input_gradient(inputs[0].shape[1:3], geometry, inputs[1], cotangent),
            _cpu_kernel_gradient(*inputs, cotangent, geometry),
        ),
        default=lambda: jax.vjp(partial(_plain, geometry=geometry), *inputs)[1](cotangent),
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _conv(x: Array, kernel: Array, geometry: _Geometry) -> Array:
    return _forward(x, kernel, geometry)


def _with_inputs(x: Array, kernel: Array, geometry: _Geometry) -> tuple[Array, tuple[Array, Array]]:
    # For a second derivative inside `scan`, JAX mixes up the kept inputs of a depthwise `_conv`.
    return (_forward if geometry.depthwise else _conv)(x, kernel, geometry), (x, kernel)


_conv.defvjp(_with_inputs, _backward)
