"""How close an image is to the true one. Both are RGB uint8 (H, W, 3)."""

import cv2
import numpy as np

_WINDOW, _SIGMA = 11, 1.5
_STABILISERS = (0.01 * 255) ** 2, (0.03 * 255) ** 2


def psnr(image: np.ndarray, truth: np.ndarray) -> float:
    return cv2.PSNR(image, truth)


def ssim(image: np.ndarray, truth: np.ndarray) -> float:
    """Wang et al. (2004), channel by channel, where the Gaussian window fits."""

    def local_mean(values: np.ndarray) -> np.ndarray:
        margin = _WINDOW // 2
        return cv2.GaussianBlur(values, (_WINDOW, _WINDOW), _SIGMA)[margin:-margin, margin:-margin]

    x, y = image.astype(float), truth.astype(float)
    product, squares = local_mean(x) * local_mean(y), local_mean(x) ** 2 + local_mean(y) ** 2
    covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
    low, high = _STABILISERS
    return float(np.mean((2 * product + low) * (2 * covariance + high) / ((squares + low) * (variances + high))))
