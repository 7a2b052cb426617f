"""Colour augmentation of RGB uint8 images (H, W, 3), with torchvision's definitions."""

import cv2
import numpy as np


def greyscale(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def adjust_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.addWeighted(image, factor, image, 0, 0)


def adjust_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = cv2.mean(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[0]
    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * mean)


def adjust_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.addWeighted(image, factor, greyscale(image), 1 - factor, 0)


def adjust_hue(image: np.ndarray, turns: float) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(round(turns * 256) % 256)  # The uint8 overflow is intended, because hue is an angle.
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def jitter(
    image: np.ndarray, rng: np.random.Generator, brightness: float, contrast: float, saturation: float, hue: float
) -> np.ndarray:
    """Applies the four adjustments in random order, each by an amount drawn uniformly from ± its argument."""
    adjustments = [
        (adjust_brightness, 1 + rng.uniform(-brightness, brightness)),
        (adjust_contrast, 1 + rng.uniform(-contrast, contrast)),
        (adjust_saturation, 1 + rng.uniform(-saturation, saturation)),
        (adjust_hue, rng.uniform(-hue, hue)),
    ]
    for index in rng.permutation(len(adjustments)):
        adjust, amount = adjustments[index]
        if amount:
            image = adjust(image, amount)
    return image


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
