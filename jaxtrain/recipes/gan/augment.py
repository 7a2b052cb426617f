"""Differentiable augmentation (Zhao et al., 2020). Each augmentation takes a key and one square image (S, S, C)."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

_LARGE_DATASET = 100_000  # From this many images on, the default chance of augmentation is 0.


def _colour(key: Array, image: Array) -> Array:
    """Jitters the brightness, the saturation and the contrast."""
    brightness, saturation, contrast = jax.random.uniform(key, (3,))
    image += brightness - 0.5
    grey = image.mean(-1, keepdims=True)
    image = grey + 2 * saturation * (image - grey)
    return image.mean() + (contrast + 0.5) * (image - image.mean())


def _translation(key: Array, image: Array) -> Array:
    """Shifts the image by up to an eighth of its side, and fills the gap with zeros."""
    max_shift = int(len(image) / 8 + 0.5)
    top, left = jax.random.randint(key, (2,), 0, 2 * max_shift + 1)
    padded = jnp.pad(image, ((max_shift, max_shift), (max_shift, max_shift), (0, 0)))
    return lax.dynamic_slice(padded, (top, left, 0), image.shape)


def _cutout(key: Array, image: Array) -> Array:
    """Zeroes a square of half the image's side, which may reach over the border."""
    side = len(image) // 2
    corner = jax.random.randint(key, (2, 1), 0, len(image) + 1) - side // 2
    in_rows, in_columns = (jnp.arange(len(image)) >= corner) & (jnp.arange(len(image)) < corner + side)
    return jnp.where((in_rows[:, None] & in_columns)[..., None], 0, image)


def _offset(axes: tuple[int, ...], key: Array, image: Array) -> Array:
    """Rolls the image along each of the axes by an even number of pixels."""
    shifts = 2 * jax.random.randint(key, (len(axes),), 0, len(image) + 1) - len(image)
    return jnp.roll(image, shifts, axes)


AUGMENTATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "color": _colour,
    "translation": _translation,
    "cutout": _cutout,
    "offset": partial(_offset, (0, 1)),
    "offset_h": partial(_offset, (1,)),
    "offset_v": partial(_offset, (0,)),
}


def default_chance(image_count: int) -> float:
    """Returns the original's probability of augmentation, which falls linearly from 0.3 as the data set grows."""
    return max(_LARGE_DATASET - image_count, 0) * 3e-6


def augment_batch(images: Array, kinds: Sequence[str], chance: float, keys: Array, batch_key: Array) -> Array:
    """Augments images (B, S, S, C) with probability `chance`.

    As in the original, `batch_key` decides for the whole batch whether it is augmented, and whether it is then
    mirrored. The `keys` (B,) draw each image's augmentations.
    """
    if not chance:
        return images
    is_augmented, is_mirrored = jax.random.uniform(batch_key, (2,)) < jnp.array([chance, 0.5])

    def augment_image(key: Array, image: Array) -> Array:
        image = jnp.where(is_mirrored, image[:, ::-1], image)
        for kind, kind_key in zip(kinds, jax.random.split(key, len(kinds)), strict=True):
            image = AUGMENTATIONS[kind](kind_key, image)
        return image

    return jnp.where(is_augmented, jax.vmap(augment_image)(keys, images), images)
