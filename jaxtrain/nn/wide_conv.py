"""Convolution with kernels that are very wide, which a CPU computes with less arithmetic as a product of spectra."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from scipy.fft import next_fast_len

_WIDE, _DEEP = 16, 32  # The saving grows with the columns, and the input channels share the transforms' cost.


def wide_conv(x: Array, kernel: Array, strides: Sequence[int], padding: Sequence[Any], **options: Any) -> Array:
    """`lax.conv_general_dilated` of x (B, H, W, C) and a kernel (h, w, C, O), with no dilation and no groups."""
    plain = partial(lax.conv_general_dilated, x, kernel, strides, padding, **options)
    if x.dtype != jnp.float32 or kernel.shape[1] < _WIDE or kernel.shape[2] < _DEEP:
        return plain()
    return lax.platform_dependent(
        cpu=lambda: _by_spectra(jnp.pad(x, ((0, 0), *padding, (0, 0))), kernel, tuple(strides)), default=plain
    )


@partial(jax.checkpoint, static_argnums=2)
def _by_spectra(x: Array, kernel: Array, strides: tuple[int, ...]) -> Array:
    """Only the rows are transformed, so an output still depends on no rows but its own."""
    (batch, height, width, _), size = x.shape, next_fast_len(x.shape[2], real=True)
    rows, taps = jnp.fft.rfft(x, size, axis=2).transpose(2, 1, 0, 3), jnp.fft.rfft(kernel, size, axis=1)
    rows = lax.collapse(jnp.concatenate([rows.real, rows.imag], -1), 1, 3)  # (F, H * B, 2 * C)
    count = (height - len(kernel) + 1) * batch
    # Times the conjugate, as one real matrix product.
    products = sum(
        rows[:, first * batch :][:, :count] @ jnp.block([[tap.real, -tap.imag], [tap.imag, tap.real]])
        for first, tap in enumerate(taps)
    )
    spectra = lax.complex(*jnp.split(products, 2, -1)).reshape(len(rows), -1, batch, kernel.shape[3])
    y = jnp.fft.irfft(spectra.transpose(2, 1, 0, 3), size, axis=2)
    return y[:, :: strides[0], : width - kernel.shape[1] + 1 : strides[1]]
