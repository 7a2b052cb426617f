"""The normalisation of colours that ImageNet weights expect."""

import jax.numpy as jnp
import numpy as np
from jax import Array

_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def normalised(images: Array) -> Array:
    """(..., 3), RGB in 0..255 -> float32."""
    return (images.astype(jnp.float32) / 255 - _MEAN) / _STD


def as_pixels(images: Array | np.ndarray) -> np.ndarray:
    """The way back, clipped to uint8."""
    return ((np.nan_to_num(images) * _STD + _MEAN).clip(0, 1) * 255).round().astype(np.uint8)
