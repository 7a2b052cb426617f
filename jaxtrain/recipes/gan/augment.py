"""Differentiable augmentation (Zhao et al., 2020). Each kind takes a key and one square image (S, S, C)."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

_PLENTY = 100_000  # With so many images, none are augmented unless the config says so.


def _colour(key: Array, image: Array) -> Array:
    brightness, saturation, contrast = jax.random.uniform(key, (3,))
    image += brightness - 0.5
    grey = image.mean(-1, keepdims=True)
    image = grey + 2 * saturation * (image - grey)
    return image.mean() + (contrast + 0.5) * (image - image.mean())


def _translation(key: Array, image: Array) -> Array:
    reach = int(len(image) / 8 + 0.5)
    top, left = jax.random.randint(key, (2,), 0, 2 * reach + 1)
    return lax.dynamic_slice(jnp.pad(image, ((reach, reach), (reach, reach), (0, 0))), (top, left, 0), image.shape)


def _cutout(key: Array, image: Array) -> Array:
    side = len(image) // 2
    first = jax.random.randint(key, (2, 1), 0, len(image) + 1) - side // 2
    rows, columns = (jnp.arange(len(image)) >= first) & (jnp.arange(len(image)) < first + side)
    return jnp.where((rows[:, None] & columns)[..., None], 0, image)


def _offset(axes: tuple[int, ...], key: Array, image: Array) -> Array:
    return jnp.roll(image, 2 * jax.random.randint(key, (len(axes),), 0, len(image) + 1) - len(image), axes)


KINDS: dict[str, Callable[[Array, Array], Array]] = {
    "color": _colour,
    "translation": _translation,
    "cutout": _cutout,
    "offset": partial(_offset, (0, 1)),
    "offset_h": partial(_offset, (1,)),
    "offset_v": partial(_offset, (0,)),
}


def chance(config: ConfigDict) -> float:
    automatic = min(0.5, max(_PLENTY - config.data.images, 0) * 3e-6)
    return config.augment.chance if config.augment.chance >= 0 else automatic


def augmented(images: Array, kinds: Sequence[str], chance: float, keys: Array, batch_key: Array) -> Array:
    """(B, S, S, C). The `batch_key` decides whether all are augmented, and mirrored; each one's own key, how."""
    if not chance:
        return images
    applies, mirrors = jax.random.uniform(batch_key, (2,)) < jnp.array([chance, 0.5])

    def changed(key: Array, image: Array) -> Array:
        image = jnp.where(mirrors, image[:, ::-1], image)
        for kind, own_key in zip(kinds, jax.random.split(key, len(kinds)), strict=True):
            image = KINDS[kind](own_key, image)
        return image

    return jnp.where(applies, jax.vmap(changed)(keys, images), images)
