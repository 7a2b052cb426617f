"""The input normalisation that ImageNet-pretrained weights expect."""

import jax.numpy as jnp
import numpy as np
from jax import Array

_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_STD = np.array([0.229, 0.224, 0.225], np.float32)


def imagenet_normalise(images: Array) -> Array:
    """Standardises RGB images (..., 3) in 0..255 by ImageNet's mean and standard deviation, in float32."""
    return (images.astype(jnp.float32) / 255 - _MEAN) / _STD


def imagenet_denormalise(images: Array | np.ndarray) -> np.ndarray:
    """Converts standardised images (..., 3) back to RGB uint8, with clipping."""
    unit_range = (np.nan_to_num(images) * _STD + _MEAN).clip(0, 1)
    return (unit_range * 255).round().astype(np.uint8)
