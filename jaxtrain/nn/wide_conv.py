"""Convolution with very wide kernels, which is faster on a CPU when it is computed by FFT."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from scipy.fft import next_fast_len

_MIN_KERNEL_WIDTH = 16  # The FFT saves more arithmetic the wider the kernel is.
_MIN_INPUT_CHANNELS = 32  # With fewer channels, the transforms cost more than they save.


def wide_conv(x: Array, kernel: Array, strides: Sequence[int], padding: Sequence[Any], **options: Any) -> Array:
    """Returns `lax.conv_general_dilated` of x (B, H, W, C) and a kernel (h, w, C, O), without dilation or groups."""
    xla_conv = partial(lax.conv_general_dilated, x, kernel, strides, padding, **options)
    _, kernel_width, input_channels, _ = kernel.shape
    if x.dtype != jnp.float32 or kernel_width < _MIN_KERNEL_WIDTH or input_channels < _MIN_INPUT_CHANNELS:
        return xla_conv()
    return lax.platform_dependent(
        cpu=lambda: _fft_conv(jnp.pad(x, ((0, 0), *padding, (0, 0))), kernel, tuple(strides)), default=xla_conv
    )


@partial(jax.checkpoint, static_argnums=2)
def _fft_conv(x: Array, kernel: Array, strides: tuple[int, ...]) -> Array:
    """Convolves without padding. Only the width is transformed, so an output depends on no rows outside its window."""
    batch, height, width, _ = x.shape
    kernel_height, kernel_width, _, features = kernel.shape
    fft_size = next_fast_len(width, real=True)
    spectra = jnp.fft.rfft(x, fft_size, axis=2).transpose(2, 1, 0, 3)
    kernel_spectra = jnp.fft.rfft(kernel, fft_size, axis=1)
    rows = lax.collapse(jnp.concatenate([spectra.real, spectra.imag], -1), 1, 3)  # (frequencies, H * B, 2 * C)
    output_rows = (height - kernel_height + 1) * batch

    def correlate_row(index: int, spectrum: Array) -> Array:
        """Multiplies by the complex conjugate of one kernel row's spectrum, as a single real matrix product."""
        shifted_rows = rows[:, index * batch :][:, :output_rows]
        return shifted_rows @ jnp.block([[spectrum.real, -spectrum.imag], [spectrum.imag, spectrum.real]])

    products = sum(correlate_row(index, spectrum) for index, spectrum in enumerate(kernel_spectra))
    output_spectra = lax.complex(*jnp.split(products, 2, -1)).reshape(len(rows), -1, batch, features)
    y = jnp.fft.irfft(output_spectra.transpose(2, 1, 0, 3), fft_size, axis=2)
    return y[:, :: strides[0], : width - kernel_width + 1 : strides[1]]
