"""Colour jitter and Gaussian blur for the mixed images, on the device. Images are RGB in [0, 1]."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.recipes.segdepth.mixing import MixSettings

_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_JITTER_PROBABILITY = 0.8
_JITTER_STRENGTH = 0.25
_BLUR_PROBABILITY = 0.5
_MIN_SIGMA = 0.15  # Sigma is uniform between this and 1 more.
_MAX_BLUR_RADIUS = 5  # Beyond it, even the widest Gaussian is below 1e-5.


def augment_mixed_images(settings: MixSettings, images: Array, keys: Array, shared_key: Array) -> Array:
    """Jitters and blurs images (B, H, W, 3) at random. Only the jitter's amounts differ between the images."""
    jitter_draw, blur_draw, sigma_draw = jax.random.uniform(shared_key, (3,))
    should_jitter = jitter_draw < _JITTER_PROBABILITY
    should_blur = blur_draw < _BLUR_PROBABILITY
    if settings.jitter:
        images = lax.cond(should_jitter, lambda x: jax.vmap(_colour_jitter)(x, keys), lambda x: x, images)
    if settings.blur:
        images = lax.cond(should_blur, lambda x: gaussian_blur(x, _MIN_SIGMA + sigma_draw), lambda x: x, images)
    return images


def rotate_hue(image: Array, turns: Array) -> Array:
    """Rotates the HSV hue of RGB (..., 3) by a fraction of a full turn, and keeps the saturation and the value."""
    red, green, blue = jnp.unstack(image, axis=-1)
    value = image.max(-1)
    chroma = value - image.min(-1)
    hue_times_chroma = jnp.select(
        [value == red, value == green], [green - blue, blue - red + 2 * chroma], red - green + 4 * chroma
    )
    hue = hue_times_chroma / jnp.maximum(chroma, 1e-12) + 6 * turns  # A full turn is 6.
    sector = (hue[..., None] + np.array([5, 3, 1])) % 6
    return value[..., None] - chroma[..., None] * jnp.minimum(sector, 4 - sector).clip(0, 1)


def gaussian_blur(images: Array, sigma: Array) -> Array:
    """Blurs images (B, H, W, C), with reflection at the edges. The kernel spans at most about a tenth of each side."""
    for axis in (1, 2):
        side = images.shape[axis]
        radius = min(side // 20, _MAX_BLUR_RADIUS)
        kernel = jax.nn.softmax(-(np.arange(-radius, radius + 1) ** 2) / (2 * sigma**2))
        padding = [(radius, radius) if other_axis == axis else (0, 0) for other_axis in range(4)]
        padded = jnp.pad(images, padding, "reflect")
        images = 0 * images
        for start, weight in enumerate(kernel):
            images += weight * lax.slice_in_dim(padded, start, start + side, axis=axis)
    return images


def _colour_jitter(image: Array, key: Array) -> Array:
    amounts = jax.random.uniform(key, (4,), minval=-_JITTER_STRENGTH, maxval=_JITTER_STRENGTH)
    brightness, contrast, saturation, hue = amounts
    image = (image * (1 + brightness)).clip(0, 1)
    mean_grey = (image @ _GREY_WEIGHTS).mean()
    image = (image + contrast * (image - mean_grey)).clip(0, 1)
    grey = (image @ _GREY_WEIGHTS)[..., None]
    image = (image + saturation * (image - grey)).clip(0, 1)
    return rotate_hue(image, hue)
