"""Rendering heatmaps on the host: the targets' Gaussians, and the prior heatmap of the previous frame's objects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxtrain.recipes.track.objects import Objects

_FALSE_PEAK_STD = 0.05  # As a fraction of the box's size.


@dataclass(frozen=True)
class PriorNoise:
    """The config's `augment.prior` section, which simulates a tracker's mistakes. The default is no noise."""

    jitter: float = 0.0
    lost: float = 0.0
    false: float = 0.0


def gaussian_radii(box_sizes: np.ndarray) -> np.ndarray:
    """Returns the radii (N,) for widths and heights (N, 2), by CornerNet's rule at an IoU of 0.7."""
    side_sums, areas = box_sizes.sum(1), box_sizes.prod(1)
    return (np.sqrt(1.96 * side_sums**2 + 3.36 * areas) - 1.4 * side_sums) / 2


def peak_radii(objects: Objects) -> list[int]:
    """Returns the radius of each object's Gaussian, in whole cells."""
    return gaussian_radii(np.ceil(objects.box_sizes).astype(float)).astype(int).tolist()


def draw_gaussian(heatmap: np.ndarray, x: int, y: int, radius: int) -> None:
    """Raises a heatmap (H, W), in place, to a Gaussian whose standard deviation is a sixth of its diameter."""
    height, width = heatmap.shape
    top, bottom = max(y - radius, 0), min(y + radius + 1, height)
    left, right = max(x - radius, 0), min(x + radius + 1, width)
    if top >= bottom or left >= right:
        return
    diameter = 2 * radius + 1
    vertical = np.exp(-18 * ((np.arange(top, bottom) - y) / diameter) ** 2)
    horizontal = np.exp(-18 * ((np.arange(left, right) - x) / diameter) ** 2)
    region = heatmap[top:bottom, left:right]
    np.maximum(region, np.outer(vertical, horizontal), out=region)


def box_region(heatmap: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Returns a view of the cells of a heatmap (H, W, C) that a box touches."""
    left, top, right, bottom = box.astype(int)
    return heatmap[top : bottom + 1, left : right + 1]


def render_ignored_regions(objects: Objects, grid_size: Sequence[int], channels: int) -> np.ndarray:
    """Returns a heatmap (H, W, channels) that is 1 inside ignored boxes, where the focal loss then has no negatives."""
    heatmap = np.zeros((*grid_size, channels), np.float32)
    ignored = objects.select(objects["ignored"]).clip_boxes(grid_size)
    for box, label in zip(ignored["box"], ignored["label"], strict=True):
        ignored_channels = slice(None) if label < 0 else label
        box_region(heatmap, box)[..., ignored_channels] = 1
    return heatmap


def with_object_peaks(heatmap: np.ndarray, objects: Objects) -> np.ndarray:
    """Returns a copy of a heatmap (H, W, classes) with a Gaussian at each object's centre."""
    heatmap = heatmap.copy()
    centres = objects.box_centres.astype(int).tolist()
    for (x, y), label, radius in zip(centres, objects["label"], peak_radii(objects), strict=True):
        draw_gaussian(heatmap[..., label], x, y, radius)
    return heatmap


def render_prior(objects: Objects, centres: np.ndarray, input_size: Sequence[int]) -> np.ndarray:
    """Returns the prior heatmap (H, W, 1), with a Gaussian of each object's size at the given centre (N, 2)."""
    heatmap = np.zeros(input_size, np.float32)
    for (x, y), radius in zip(centres.astype(int).tolist(), peak_radii(objects), strict=True):
        draw_gaussian(heatmap, x, y, radius)
    return heatmap[..., None]


def render_noisy_prior(
    objects: Objects, input_size: Sequence[int], noise: PriorNoise, rng: np.random.Generator
) -> tuple[np.ndarray, Objects]:
    """Returns a prior heatmap (H, W, 1) with jittered, lost and false peaks, and the objects that it was made from.

    Those objects gain the columns `jittered_centre` and `lost`.
    """
    objects = objects.select(~objects["crowd"]).visible_in(input_size)
    count = objects.count
    jittered_centres = objects.box_centres + rng.normal(0, noise.jitter, (count, 2)) * objects.box_sizes
    false_centres = objects.box_centres + rng.normal(0, _FALSE_PEAK_STD, (count, 2)) * objects.box_sizes
    is_kept = rng.random(count) >= noise.lost
    has_false_peak = is_kept & (rng.random(count) < noise.false)

    peaks = Objects.concatenate([objects.select(is_kept), objects.select(has_false_peak)])
    centres = np.vstack([jittered_centres[is_kept], false_centres[has_false_peak]])
    heatmap = render_prior(peaks, centres, input_size)
    return heatmap, objects.with_columns(jittered_centre=jittered_centres, lost=~is_kept)
