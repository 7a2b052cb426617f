"""Pasting a part of each image onto the next one, and disturbing the result. Masks are bool (B, H, W)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.nn.channels import class_sums

BY_DEPTH = ("depthcomp", "depth", "depthhist")
MASKS = ("none", "class", *BY_DEPTH)
_GREY = np.array([0.299, 0.587, 0.114], np.float32)
_BINS, _JITTER, _BLUR_REACH = 100, 0.25, 5  # Beyond that reach, the widest Gaussian is below 1e-5.


def following(x: Array, axis: str | None) -> Array:
    """Each example's successor in a ring over all devices."""
    devices = lax.axis_size(axis) if axis else 0
    first = lax.ppermute(x[:1], axis, [((i + 1) % devices, i) for i in range(devices)]) if axis else x[:1]
    return jnp.concatenate([x[1:], first])


def mixed(mask: Array, x: Array, axis: str | None = None) -> Array:
    return jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - 3)), x, following(x, axis))


def stretched(disparity: Array) -> Array:
    """(B, H, W): each image's from 0 to 1."""
    above = disparity - disparity.min((1, 2), keepdims=True)
    return above / jnp.maximum(above.max((1, 2), keepdims=True), 1e-12)


def _drawn(keys: Array, low: Array | float, high: Array | float) -> Array:
    """(B, 1, 1)."""
    return (low + (high - low) * jax.vmap(jax.random.uniform)(keys))[:, None, None]


def class_mask(labels: Array, classes: int, keys: Array) -> Array:
    """A random half of the classes that each image has."""
    present = class_sums(jnp.ones(labels.shape), labels, classes) > 0
    ranks = jnp.where(present, jax.vmap(lambda key: jax.random.uniform(key, (classes,)))(keys), 2).argsort().argsort()
    chosen = ranks < present.sum(1, keepdims=True) // 2
    return jax.vmap(lambda own, where: own.at[where].get(mode="fill", fill_value=False))(chosen, labels)


def _histogram_range(values: Array) -> tuple[Array, Array]:
    """From where 40% lie below, to the last dense bin but the top one."""
    counts, edges = jnp.histogram(values, _BINS)
    low = edges[jnp.argmax(counts.cumsum() > 0.4 * values.size)]
    dense = (counts > 1.5 * values.size * jnp.diff(edges))[:-1]
    return low, jnp.where(dense.any(), jnp.where(dense, edges[1:-1], -jnp.inf).max(), low)


def depth_mask(settings: ConfigDict, disparity: Array, keys: Array, axis: str | None = None) -> Array:
    """Disparity (B, H, W) is in [0, 1], and large is near."""
    if settings.mask == "depthcomp":
        nearer = disparity >= following(disparity, axis) - settings.margin
        return nearer & (disparity >= _drawn(keys, *settings.foreground))
    if settings.mask == "depth":
        return disparity >= _drawn(keys, 0.1, 0.4)
    return jnp.log1p(disparity) >= _drawn(keys, *jax.vmap(_histogram_range)(jnp.log1p(disparity)))


def turned_hue(image: Array, turns: Array) -> Array:
    """(..., 3), keeping HSV's saturation and value."""
    (red, green, blue), top = jnp.unstack(image, axis=-1), image.max(-1)
    span = top - image.min(-1)
    sixths = jnp.select([top == red, top == green], [green - blue, blue - red + 2 * span], red - green + 4 * span)
    place = ((sixths / jnp.maximum(span, 1e-12) + 6 * turns)[..., None] + np.array([5, 3, 1])) % 6
    return top[..., None] - span[..., None] * jnp.minimum(place, 4 - place).clip(0, 1)


def _jittered(image: Array, key: Array) -> Array:
    brightness, contrast, saturation, hue = jax.random.uniform(key, (4,), minval=-_JITTER, maxval=_JITTER)
    image = (image * (1 + brightness)).clip(0, 1)
    image = (image + contrast * (image - (image @ _GREY).mean())).clip(0, 1)
    return turned_hue((image + saturation * (image - (image @ _GREY)[..., None])).clip(0, 1), hue)


def blurred(images: Array, sigma: Array) -> Array:
    """The kernel spans about a tenth of each side."""
    for axis in (1, 2):
        side = images.shape[axis]
        reach = min(side // 20, _BLUR_REACH)
        taps = jax.nn.softmax(-(np.arange(-reach, reach + 1) ** 2) / (2 * sigma**2))
        padded = jnp.pad(images, [(reach * (own == axis),) * 2 for own in range(4)], "reflect")
        images = sum((tap * lax.slice_in_dim(padded, i, i + side, axis=axis) for i, tap in enumerate(taps)), 0 * images)
    return images


def disturbed(settings: ConfigDict, images: Array, keys: Array, shared_key: Array) -> Array:
    """Whether to jitter and how to blur is decided for the whole batch."""
    jitters, blurs, width = jax.random.uniform(shared_key, (3,))
    changes: list[tuple[bool, Array, Callable]] = [
        (settings.jitter, jitters < 0.8, lambda x: jax.vmap(_jittered)(x, keys)),
        (settings.blur, blurs < 0.5, lambda x: blurred(x, 0.15 + width)),
    ]
    for enabled, chosen, change in changes:
        images = lax.cond(chosen, change, lambda x: x, images) if enabled else images
    return images
