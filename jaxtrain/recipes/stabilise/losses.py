"""The formulas of StabNet's loss terms."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.warp import warp
from jaxtrain.recipes.stabilise import spline


def masked_mse(first: Array, second: Array, masks: Array) -> Array:
    """Returns the mean over images (B, H, W, C) of the squared error inside their masks (B, H, W, 1)."""
    errors = ((masks * (first - second)) ** 2).mean((1, 2, 3))
    coverage = jnp.maximum(masks.mean((1, 2, 3)), 1e-6)
    return (errors / coverage).mean()


def temporal_loss(images: Array, masks: Array, flow: Array) -> Array:
    """Returns the masked error between the output at t - 1 and the output at t, warped back along the flow.

    The rows of `images` (2 * B, H, W, 3) and `masks` (2 * B, H, W, 1) alternate between t - 1 and t. `flow`
    (B, H, W, 2) is the stable video's, from t - 1 to t.
    """
    later = jnp.concatenate([images, masks], -1)[1::2]
    warped, _ = warp(later, flow)
    return masked_mse(warped[..., :3], images[::2], warped[..., 3:] * masks[::2])


def match_loss(offsets: Array, matches: Array, is_match: Array) -> Array:
    """Returns the mean squared distance between each shaky point and where the spline maps its stable point.

    `matches` (B, N, 4) holds a shaky point and then a stable one, and `is_match` (B, N) is false for padding.
    """
    mapped_points = spline.map_points(offsets, matches[..., 2:])
    squared_distances = ((mapped_points - matches[..., :2]) ** 2).sum(-1)
    return ((squared_distances * is_match).sum(1) / jnp.maximum(is_match.sum(1), 1)).mean()


def distortion_loss(offsets: Array) -> Array:
    """Returns how far the grid's cells are from squares, for offsets (B, 25, 2). It is 0 for any similarity."""
    points = ((spline.CONTROL_POINTS + offsets + 1) / 2).reshape(-1, spline.GRID_SIDE, spline.GRID_SIDE, 2)
    corners = jnp.stack([points[:, :-1, :-1], points[:, :-1, 1:], points[:, 1:, 1:], points[:, 1:, :-1]])  # Clockwise.
    to_next = jnp.roll(corners, -1, 0) - corners
    to_previous = jnp.roll(corners, 1, 0) - corners
    # At each corner of a square, one edge is the other turned by a right angle.
    turned = to_previous[..., ::-1] * np.array([1, -1])
    return ((to_next - turned) ** 2).sum(-1).mean()


def feature_correlation(first: Array, second: Array) -> Array:
    """Returns the all-pairs correlation (B, h * w, h * w) of two feature maps (B, h, w, C), min-max normalised."""
    first = _l2_normalise(lax.collapse(first, 1, 3), axis=2)
    second = _l2_normalise(lax.collapse(second, 1, 3), axis=2)
    correlation = _l2_normalise(jnp.maximum(first @ second.mT, 0), axis=1)
    above_minimum = correlation - correlation.min((1, 2), keepdims=True)
    return above_minimum / jnp.maximum(above_minimum.max((1, 2), keepdims=True), 1e-6)


def _l2_normalise(x: Array, axis: int) -> Array:
    return x * lax.rsqrt((x**2).sum(axis, keepdims=True) + 1e-12)
