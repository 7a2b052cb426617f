"""How close images (..., H, W, C) in [0, 1] are to the true ones. NumPy stays on the host, and JAX differentiates."""

from typing import Any

import numpy as np

_WINDOW = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
_TAPS = (_WINDOW / _WINDOW.sum()).tolist()
_STABILISERS = 0.01**2, 0.03**2


def psnr(mean_squared_error: Any) -> Any:
    """In dB, and at most 60."""
    return -10 * np.log10(mean_squared_error + 1e-6)


def ssim(images: Any, truths: Any) -> Any:
    """(...): Wang et al. (2004), channel by channel, where the Gaussian window fits."""
    ours, theirs = _local_mean(images), _local_mean(truths)
    product, squares = ours * theirs, ours**2 + theirs**2
    covariance, variances = _local_mean(images * truths) - product, _local_mean(images**2 + truths**2) - squares
    low, high = _STABILISERS
    return ((2 * product + low) * (2 * covariance + high) / ((squares + low) * (variances + high))).mean((-3, -2, -1))


def _local_mean(x: Any) -> Any:
    """An axis shorter than the window is not filtered. Sums of slices, because a GPU's convolution is too coarse."""
    height, width = (side - len(_TAPS) + 1 for side in x.shape[-3:-1])
    if height > 0:
        x = sum(tap * x[..., first : first + height, :, :] for first, tap in enumerate(_TAPS))
    if width > 0:
        x = sum(tap * x[..., first : first + width, :] for first, tap in enumerate(_TAPS))
    return x
