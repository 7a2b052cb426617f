"""ClassMix and DepthMix, which paste a part of each image onto the next one in the batch.

A mask is bool (B, H, W), and is true where an image keeps its own pixel.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.channels import class_sums

DEPTH_MASKS = ("depthcomp", "depth", "depthhist")
MASKS = ("none", "class", *DEPTH_MASKS)
_HISTOGRAM_BINS = 100


@dataclass(frozen=True)
class MixSettings:
    """The keys of the config's `mix` section that the loss depends on."""

    mask: str
    true_labels: bool
    online_depth: bool
    unmixed_too: bool
    margin: float
    foreground: tuple[float, float]
    jitter: bool
    blur: bool


def next_examples(batch: Array, axis: str | None) -> Array:
    """Returns the batch rolled by one, so that each row holds its successor. The roll spans all devices of `axis`."""
    wrapped_row = batch[:1]
    if axis:
        devices = lax.axis_size(axis)
        to_previous_device = [((device + 1) % devices, device) for device in range(devices)]
        wrapped_row = lax.ppermute(wrapped_row, axis, to_previous_device)
    return jnp.concatenate([batch[1:], wrapped_row])


def mix_with_next(mask: Array, batch: Array, axis: str | None = None) -> Array:
    """Returns each example, (B, H, W) or (B, H, W, C), where its mask is true, and the next example elsewhere."""
    if batch.ndim == 4:
        mask = mask.reshape(*mask.shape, 1)
    return jnp.where(mask, batch, next_examples(batch, axis))


def normalise_disparity(disparity: Array) -> Array:
    """Min-max normalises each disparity map (B, H, W) to [0, 1]."""
    above_minimum = disparity - disparity.min((1, 2), keepdims=True)
    return above_minimum / jnp.maximum(above_minimum.max((1, 2), keepdims=True), 1e-12)


def class_mask(labels: Array, class_count: int, keys: Array) -> Array:
    """Returns ClassMix's mask: the pixels of a random half of the classes that are in each image (B, H, W)."""
    is_present = class_sums(jnp.ones(labels.shape), labels, class_count) > 0
    priorities = jax.vmap(lambda key: jax.random.uniform(key, (class_count,)))(keys)
    ranks = jnp.where(is_present, priorities, 2).argsort().argsort()  # Absent classes rank last.
    is_chosen = ranks < is_present.sum(1, keepdims=True) // 2

    def look_up(image_choices: Array, image_labels: Array) -> Array:
        return image_choices.at[image_labels].get(mode="fill", fill_value=False)  # Ignored pixels are never chosen.

    return jax.vmap(look_up)(is_chosen, labels)


def depth_mask(settings: MixSettings, disparity: Array, keys: Array, axis: str | None = None) -> Array:
    """Returns the mask of each image's near pixels, from its disparity (B, H, W) in [0, 1], where 1 is nearest."""
    if settings.mask == "depthcomp":
        is_in_front = disparity >= next_examples(disparity, axis) - settings.margin
        return is_in_front & (disparity >= _random_thresholds(keys, *settings.foreground))
    if settings.mask == "depth":
        return disparity >= _random_thresholds(keys, 0.1, 0.4)
    log_disparity = jnp.log1p(disparity)
    low, high = jax.vmap(_histogram_threshold_range)(log_disparity)
    return log_disparity >= _random_thresholds(keys, low, high)


def _random_thresholds(keys: Array, low: Array | float, high: Array | float) -> Array:
    """Returns a uniform draw for each image, as (B, 1, 1)."""
    return (low + (high - low) * jax.vmap(jax.random.uniform)(keys))[:, None, None]


def _histogram_threshold_range(values: Array) -> tuple[Array, Array]:
    """Returns the range of `depthhist`'s threshold for one image.

    It starts at the bin of the 40th percentile, and ends after the highest bin, except the last, whose density is
    above 1.5.
    """
    counts, edges = jnp.histogram(values, _HISTOGRAM_BINS)
    low = edges[jnp.argmax(counts.cumsum() > 0.4 * values.size)]
    is_dense = (counts > 1.5 * values.size * jnp.diff(edges))[:-1]
    has_dense_bin = is_dense.any()
    highest_dense_edge = jnp.where(is_dense, edges[1:-1], -jnp.inf).max()
    return low, jnp.where(has_dense_bin, highest_dense_edge, low)
