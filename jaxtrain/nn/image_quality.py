"""PSNR and SSIM of images (..., H, W, C) in [0, 1]. SSIM takes NumPy arrays, or JAX arrays to be differentiable."""

from typing import Any

import numpy as np

_GAUSSIAN = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
_WINDOW = (_GAUSSIAN / _GAUSSIAN.sum()).tolist()
_C1 = 0.01**2
_C2 = 0.03**2


def psnr(mean_squared_error: Any) -> Any:
    """Returns the peak signal-to-noise ratio in dB, which an epsilon caps at 60."""
    return -10 * np.log10(mean_squared_error + 1e-6)


def ssim(images: Any, truths: Any) -> Any:
    """Returns each image's SSIM (Wang et al., 2004), averaged over the channels and the valid windows."""
    image_mean = _local_mean(images)
    truth_mean = _local_mean(truths)
    mean_product = image_mean * truth_mean
    mean_squares = image_mean**2 + truth_mean**2
    covariance = _local_mean(images * truths) - mean_product
    variance_sum = _local_mean(images**2 + truths**2) - mean_squares
    numerator = (2 * mean_product + _C1) * (2 * covariance + _C2)
    denominator = (mean_squares + _C1) * (variance_sum + _C2)
    return (numerator / denominator).mean((-3, -2, -1))


def _local_mean(x: Any) -> Any:
    """Applies the Gaussian window without padding. An axis that is shorter than the window is not filtered."""
    # This sums slices, because a GPU's convolution is too imprecise for the variances.
    height, width = (side - len(_WINDOW) + 1 for side in x.shape[-3:-1])
    if height > 0:
        x = sum(weight * x[..., start : start + height, :, :] for start, weight in enumerate(_WINDOW))
    if width > 0:
        x = sum(weight * x[..., start : start + width, :] for start, weight in enumerate(_WINDOW))
    return x
