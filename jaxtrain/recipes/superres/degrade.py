"""A poor scan from a sharp one, on the same grid."""

import cv2
import numpy as np
from ml_collections import ConfigDict
from scipy.ndimage import gaussian_filter1d

AXES = {"plane": (1, 2), "slices": (0,), "rows": (1,), "columns": (2,)}


def degraded(slices: np.ndarray, settings: ConfigDict, rng: np.random.Generator) -> np.ndarray:
    """(S, H, W, C). A volume's noise is Rician, like that of a magnitude image, and a photograph's Gaussian."""
    factor = rng.choice(settings.factors)
    for axis in AXES[settings.along]:
        slices = np.moveaxis(_coarse(np.moveaxis(slices, axis, 0), factor, settings.blur * factor), 0, axis)
    slices = slices + settings.noise * rng.standard_normal(slices.shape, np.float32)
    if len(slices) > 1:
        slices = np.hypot(slices, settings.noise * rng.standard_normal(slices.shape, np.float32))
    return slices.clip(0, 1)


def _coarse(values: np.ndarray, factor: float, sigma: float) -> np.ndarray:
    """Blurred, subsampled and interpolated back, along the first axis."""
    lines = values.reshape(len(values), -1)
    lines = gaussian_filter1d(lines, sigma, axis=0) if sigma else lines
    few = cv2.resize(lines, (lines.shape[1], max(1, round(len(lines) / factor))), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(few, lines.shape[::-1], interpolation=cv2.INTER_CUBIC).reshape(values.shape)
