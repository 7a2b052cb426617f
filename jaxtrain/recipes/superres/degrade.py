"""Simulates a low-resolution scan from a high-resolution one, on the same grid."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

AXES = {"plane": (1, 2), "slices": (0,), "rows": (1,), "columns": (2,)}  # By `degrade.along`.


@dataclass(frozen=True)
class DegradeSettings:
    """The config's `degrade` section."""

    factors: tuple[float, ...]
    blur: float
    along: str
    noise: float


def degrade_slices(slices: np.ndarray, settings: DegradeSettings, rng: np.random.Generator) -> np.ndarray:
    """Lowers the resolution of slices (S, H, W, C) and adds noise.

    A photograph's noise is Gaussian. A volume's is Rician, like that of an MRI magnitude image.
    """
    factor = rng.choice(settings.factors)
    for axis in AXES[settings.along]:
        coarse = _lower_resolution(np.moveaxis(slices, axis, 0), factor, sigma=settings.blur * factor)
        slices = np.moveaxis(coarse, 0, axis)
    slices = slices + settings.noise * rng.standard_normal(slices.shape, np.float32)
    if len(slices) > 1:
        slices = np.hypot(slices, settings.noise * rng.standard_normal(slices.shape, np.float32))
    return slices.clip(0, 1)


def _lower_resolution(values: np.ndarray, factor: float, sigma: float) -> np.ndarray:
    """Blurs and subsamples the first axis, and interpolates it back to its length."""
    matrix = values.reshape(len(values), -1)
    rows, columns = matrix.shape
    if sigma:
        matrix = gaussian_filter1d(matrix, sigma, axis=0)
    subsampled = cv2.resize(matrix, (columns, max(1, round(rows / factor))), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(subsampled, (columns, rows), interpolation=cv2.INTER_CUBIC).reshape(values.shape)
