"""A 2D convolution that is fast on every platform.

XLA's CPU backend has no fast depthwise convolution, and its convolution gradients lose their fast path inside `scan`.
Both cost a factor of 10 to 50, so on a CPU they are written out here, and wide layers take Winograd's form.
GPUs and TPUs get XLA's own convolution.

A "tap" is one position of the kernel, numbered in row-major order.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn import winograd
from jaxtrain.nn.fusion import fusion_barrier

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_MIN_CHANNELS_PER_TAP = 64  # With fewer input channels, one matrix product for each tap is too thin to be fast.
_DEPTHWISE_BANDS = 6  # This halves the time of a depthwise kernel's gradient. With more, it rises again.
_EXAMPLES_PER_GROUP = 4  # This many examples fit in the CPU's cache. A large batch at once takes twice as long.


class _Geometry(NamedTuple):
    size: int
    stride: int
    dilation: int
    padding: int
    depthwise: bool

    @property
    def span(self) -> int:
        """The side of the dilated kernel."""
        return self.dilation * (self.size - 1) + 1

    def suits_winograd(self, shape: tuple[int, ...], features: int, for_kernel_gradient: bool = False) -> bool:
        is_plain = self.size in winograd.KERNEL_SIZES and self.stride == self.dilation == 1 and not self.depthwise
        return is_plain and winograd.pays(shape, features, for_kernel_gradient=for_kernel_gradient)


def matmul(x: Array, kernel: Array) -> Array:
    """Multiplies x (..., C) by a kernel (C, O)."""
    # Without the flattening, the kernel's gradient would begin with a slow transposing copy on a CPU.
    return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)


def einsum_to_float32(subscripts: str, first: Array, second: Array) -> Array:
    """Returns an unrounded product. The gradients of 16-bit factors stay on a GPU's tensor cores, as TF32 products."""
    precision = None if first.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(subscripts, first, second, precision=precision, preferred_element_type=jnp.float32)


def conv2d(
    x: Array, kernel: Array, *, stride: int = 1, dilation: int = 1, padding: int | None = None, depthwise: bool = False
) -> Array:
    """Convolves x (B, H, W, C) with a kernel (k, k, C, O), or (k, k, 1, C) if depthwise.

    Each edge gets `padding` zeros, by default dilation * (k - 1) / 2 whatever the stride, as in PyTorch.
    Reverse-mode derivatives of any order work; forward mode (`jax.jvp`) does not.
    """
    size = kernel.shape[0]
    if padding is None:
        padding = dilation * (size - 1) // 2
    if size == 1 and padding == 0 and not depthwise:
        return _pointwise_conv(x, kernel, stride)
    return _conv(x, kernel, _Geometry(size, stride, dilation, padding, depthwise))


# Without the rematerialisation, a `scan` would save a flattened copy of x as well as x itself.
@partial(jax.checkpoint, prevent_cse=False, static_argnums=2)
def _pointwise_conv(x: Array, kernel: Array, stride: int) -> Array:
    return matmul(x[:, ::stride, ::stride], kernel[0, 0])


def _xla_conv(x: Array, kernel: Array, geometry: _Geometry) -> Array:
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


def _tap_input(padded: Array, tap: int | Array, geometry: _Geometry) -> Array:
    """Returns the values (B, out H, out W, C) of the padded input that one tap is multiplied with."""
    batch, height, width, channels = padded.shape
    row, column = (geometry.dilation * position for position in divmod(tap, geometry.size))
    shape = (batch, height - geometry.span + 1, width - geometry.span + 1, channels)
    window = lax.dynamic_slice(padded, (0, row, column, 0), shape, allow_negative_indices=False)
    return lax.slice(window, (0, 0, 0, 0), shape, (1, geometry.stride, geometry.stride, 1))


def _cpu_depthwise_conv(padded: Array, kernel: Array, geometry: _Geometry) -> Array:
    """Returns a depthwise convolution as a float32 sum of shifted slices."""
    weights = kernel.astype(jnp.float32).reshape(geometry.size**2, -1)
    padded_f32 = padded.astype(jnp.float32)
    if geometry.size > 3:
        padded_f32 = fusion_barrier(padded_f32)
    terms = [_tap_input(padded_f32, tap, geometry) * weights[tap] for tap in range(len(weights))]
    if geometry.size <= 3:  # Nine taps are cheap enough to be fused into each consumer.
        return sum(terms[1:], terms[0]).astype(padded.dtype)
    # One pass for each row of the kernel. A single loop would read more streams than the L1 cache has ways.
    output: Any = 0
    for first in range(0, len(terms), geometry.size):
        output = fusion_barrier(sum(terms[first : first + geometry.size], output))
    return output.astype(padded.dtype)


def _cpu_input_gradient(input_size: tuple[int, ...], geometry: _Geometry, kernel: Array, cotangent: Array) -> Array:
    """Returns the input's gradient: the cotangent, dilated by the stride, convolved with the flipped kernel."""
    if geometry.suits_winograd(cotangent.shape, kernel.shape[2]):
        return winograd.convolve(cotangent, kernel, geometry.size - 1 - geometry.padding, transposed=True)
    padding = []
    for input_side, output_side in zip(input_size, cotangent.shape[1:3], strict=True):
        dilated_side = (output_side - 1) * geometry.stride + 1
        padding.append((geometry.span - 1 - geometry.padding, input_side + geometry.padding - dilated_side))
    flipped = kernel[::-1, ::-1]
    if geometry.depthwise:
        with_interior = [(before, after, geometry.stride - 1) for before, after in padding]
        padded = lax.pad(cotangent, jnp.zeros((), cotangent.dtype), [(0, 0, 0), *with_interior, (0, 0, 0)])
        return _cpu_depthwise_conv(padded, flipped, geometry._replace(stride=1))
    return lax.conv_general_dilated(
        cotangent,
        flipped.swapaxes(2, 3),
        window_strides=(1, 1),
        padding=padding,
        lhs_dilation=(geometry.stride,) * 2,
        rhs_dilation=(geometry.dilation,) * 2,
        dimension_numbers=_LAYOUT,
    )


def _cpu_kernel_gradient(x: Array, kernel: Array, cotangent: Array, geometry: _Geometry) -> Array:
    """Returns the kernel's gradient, computed in float32 in whichever way is fastest for this shape."""
    if geometry.suits_winograd(x.shape, kernel.shape[3], for_kernel_gradient=True):
        return winograd.kernel_gradient(x, cotangent, geometry.size, geometry.padding).astype(kernel.dtype)
    padded = _pad(x, geometry.padding).astype(jnp.float32)
    cotangent = cotangent.astype(jnp.float32)
    if geometry.depthwise:
        gradient = _depthwise_kernel_gradient(padded, cotangent, geometry)
    elif x.shape[3] >= _MIN_CHANNELS_PER_TAP:
        gradient = _kernel_gradient_by_taps(padded, cotangent, geometry)
    elif geometry.stride == 2:
        gradient = _kernel_gradient_by_planes(padded, cotangent, geometry)
    else:
        gradient = _kernel_gradient_by_conv(padded, cotangent, geometry)
    return gradient.reshape(kernel.shape).astype(kernel.dtype)


def _depthwise_kernel_gradient(padded: Array, cotangent: Array, geometry: _Geometry) -> Array:
    """Sums each tap's products with the cotangent. Bands of rows are added first, so that fewer values reach memory."""
    batch, height, width, channels = cotangent.shape
    band_height = math.ceil(height / _DEPTHWISE_BANDS)
    extra_rows = -height % band_height
    cotangent = jnp.pad(cotangent, ((0, 0), (0, extra_rows), (0, 0), (0, 0)))
    padded = jnp.pad(padded, ((0, 0), (0, extra_rows * geometry.stride), (0, 0), (0, 0)))
    input_height = (band_height - 1) * geometry.stride + geometry.span
    # A product with ones is faster than a reduction. It has two rows, because XLA would rewrite one into a reduction.
    ones = jnp.ones((2, batch * band_height * width))

    def band_products(tap: Array, top: int) -> Array:
        band = lax.slice_in_dim(padded, top * geometry.stride, top * geometry.stride + input_height, axis=1)
        return _tap_input(band, tap, geometry) * cotangent[:, top : top + band_height]

    def tap_gradient(tap: Array) -> Array:
        first, *others = (band_products(tap, top) for top in range(0, height, band_height))
        return ones @ sum(others, first).reshape(-1, channels)

    return lax.map(tap_gradient, jnp.arange(geometry.size**2))[:, 0]


def _kernel_gradient_by_conv(padded: Array, cotangent: Array, geometry: _Geometry) -> Array:
    """Convolves the input with the cotangent, with a few examples at a time in the role of the channels."""

    def group_gradient(group: tuple[Array, Array]) -> Array:
        inputs, cotangents = group
        # The barrier keeps XLA from folding the transposes into the convolution, which then has no fast path.
        lhs, rhs = lax.optimization_barrier((inputs.transpose(3, 1, 2, 0), cotangents.transpose(1, 2, 0, 3)))
        gradient = lax.conv_general_dilated(
            lhs,
            rhs,
            window_strides=(geometry.dilation,) * 2,
            padding="VALID",
            rhs_dilation=(geometry.stride,) * 2,
            dimension_numbers=_LAYOUT,
        )
        return gradient[:, : geometry.size, : geometry.size].transpose(1, 2, 0, 3)

    group_size = math.gcd(len(padded), _EXAMPLES_PER_GROUP)
    groups = jax.tree.map(lambda x: x.reshape(-1, group_size, *x.shape[1:]), (padded, cotangent))
    return lax.map(group_gradient, groups).sum(0)


def _kernel_gradient_by_taps(padded: Array, cotangent: Array, geometry: _Geometry) -> Array:
    """Multiplies the cotangent with each tap's input."""
    cotangent_rows = cotangent.reshape(-1, cotangent.shape[3])

    def tap_gradient(tap: Array) -> Array:
        return _tap_input(padded, tap, geometry).reshape(-1, padded.shape[3]).T @ cotangent_rows

    return lax.map(tap_gradient, jnp.arange(geometry.size**2))


def _kernel_gradient_by_planes(padded: Array, cotangent: Array, geometry: _Geometry) -> Array:
    """Multiplies each example's cotangent with all taps' inputs at once (im2col).

    The input is first split into a plane for each channel and each phase of the stride, so that taps copy whole rows.
    """
    stride, (_, height, width, features) = geometry.stride, cotangent.shape
    offsets = [divmod(geometry.dilation * index, stride) for index in range(geometry.size)]
    padded = jnp.pad(padded, ((0, 0), *((0, -side % stride) for side in padded.shape[1:3]), (0, 0)))

    def example_gradient(example: tuple[Array, Array]) -> Array:
        x, rows = example
        planes = fusion_barrier(x.reshape(len(x) // stride, stride, -1, stride, x.shape[2]).transpose(1, 3, 4, 0, 2))
        taps = [planes[i, j, :, top : top + height, left : left + width] for top, i in offsets for left, j in offsets]
        return jnp.concatenate(taps).reshape(-1, height * width) @ rows.reshape(-1, features)

    return lax.map(example_gradient, (padded, cotangent)).sum(0)


def _input_gradient_forward(
    input_size: tuple[int, ...], geometry: _Geometry, kernel: Array, cotangent: Array
) -> tuple[Array, tuple[Array, Array]]:
    return _cpu_input_gradient(input_size, geometry, kernel, cotangent), (kernel, cotangent)


def _input_gradient_backward(
    input_size: tuple[int, ...], geometry: _Geometry, residuals: tuple[Array, Array], outer_cotangent: Array
) -> tuple[Array, Array]:
    kernel, cotangent = residuals
    return _cpu_kernel_gradient(outer_cotangent, kernel, cotangent, geometry), _conv(outer_cotangent, kernel, geometry)


# A gradient penalty differentiates the input's gradient, and XLA's own second derivative is as slow as its first.
_cpu_dense_input_gradient = jax.custom_vjp(_cpu_input_gradient, nondiff_argnums=(0, 1))
_cpu_dense_input_gradient.defvjp(_input_gradient_forward, _input_gradient_backward)


# This and the backward pass are jitted so that all layers of one shape share a single trace.
@partial(jax.jit, static_argnums=2, inline=True)
def _conv_primal(x: Array, kernel: Array, geometry: _Geometry) -> Array:
    xla_conv = partial(_xla_conv, x, kernel, geometry)
    if geometry.depthwise:
        return lax.platform_dependent(
            cpu=lambda: _cpu_depthwise_conv(_pad(x, geometry.padding), kernel, geometry), default=xla_conv
        )
    if geometry.suits_winograd(x.shape, kernel.shape[3]):
        return lax.platform_dependent(cpu=lambda: winograd.convolve(x, kernel, geometry.padding), default=xla_conv)
    return xla_conv()


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _conv(x: Array, kernel: Array, geometry: _Geometry) -> Array:
    return _conv_primal(x, kernel, geometry)


def _conv_forward(x: Array, kernel: Array, geometry: _Geometry) -> tuple[Array, tuple[Array, Array]]:
    # In a second derivative inside `scan`, JAX mixes up the residuals of a depthwise `_conv`, so that is bypassed.
    conv: Callable = _conv_primal if geometry.depthwise else _conv
    return conv(x, kernel, geometry), (x, kernel)


@partial(jax.jit, static_argnums=0, inline=True)
def _conv_backward(geometry: _Geometry, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = residuals

    def cpu_gradients() -> tuple[Array, Array]:
        input_gradient: Callable = _cpu_input_gradient if geometry.depthwise else _cpu_dense_input_gradient
        return (
            input_gradient(x.shape[1:3], geometry, kernel, cotangent),
            _cpu_kernel_gradient(x, kernel, cotangent, geometry),
        )

    def xla_gradients() -> tuple[Array, Array]:
        _, pull_back = jax.vjp(partial(_xla_conv, geometry=geometry), x, kernel)
        return pull_back(cotangent)

    return lax.platform_dependent(cpu=cpu_gradients, default=xla_gradients)


_conv.defvjp(_conv_forward, _conv_backward)
