"""Monodepth2's self-supervised depth loss (Godard et al., 2019): a frame must match its neighbours, warped onto it."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.extremes import select_minimum
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.segdepth.geometry import backproject, disparity_to_depth, project, sample_with_border

_SSIM_WEIGHT = 0.85  # L1 has the rest of the photometric error.
_SSIM_C1 = 1e-4
_SSIM_C2 = 9e-4
_TIE_BREAK_NOISE = 1e-5


@dataclass(frozen=True)
class MonodepthSettings:
    """The config's `loss.mono` section. The number of scales follows from each sample's pyramid."""

    ssim: bool
    average: bool
    automask: bool
    smoothness: float
    depths: tuple[float, float]


def losses_by_scale(
    settings: MonodepthSettings,
    disparities: Sequence[Array],
    pyramid: Sequence[Array],
    neighbours: Array,
    camera: Array,
    poses: Array,
    noise_keys: Array | None = None,
) -> Array:
    """Returns the reprojection loss plus the smoothness penalty at each scale of the pyramid, as (scales,).

    `disparities` (B, h, w, 1) and the target frame's `pyramid` (B, h, w, 3) start from the finest scale. `neighbours`
    are (B, 2, H, W, 3), and `poses` (B, 2, 4, 4) lead to them. `noise_keys` (B,) break the automask's ties.
    """

    def errors_to_target(frames: Array) -> Array:
        return photometric_error(frames, pyramid[0][:, None], settings.ssim)

    def reduce_over_neighbours(errors: Array) -> Array:
        return errors.mean(1) if settings.average else select_minimum(errors[:, 0], errors[:, 1])

    identity_errors = errors_to_target(neighbours)
    if noise_keys is not None:
        noise = jax.vmap(lambda key: jax.random.normal(key, identity_errors.shape[1:]))(noise_keys)
        identity_errors += _TIE_BREAK_NOISE * noise

    def reprojection_loss(disparity: Array) -> Array:
        warped = warp_neighbours(disparity_to_depth(disparity, settings.depths), neighbours, camera, poses)
        errors = reduce_over_neighbours(errors_to_target(warped))
        if settings.automask:
            errors = select_minimum(errors, reduce_over_neighbours(identity_errors))
        return errors.mean()

    disparities = disparities[: len(pyramid)]
    upsampled = jnp.stack([bilinear(disparity, neighbours.shape[2:4], aligned=False) for disparity in disparities])
    penalties = jnp.stack(
        [smoothness_loss(disparity, pyramid[scale]) / 2**scale for scale, disparity in enumerate(disparities)]
    )
    return jax.vmap(reprojection_loss)(upsampled) + settings.smoothness * penalties


def warp_neighbours(depth: Array, neighbours: Array, camera: Array, poses: Array) -> Array:
    """Returns both neighbours (B, 2, H, W, 3) as the target frame's camera would see them, given its depth."""
    positions = [project(backproject(depth, camera), camera, pose) for pose in jnp.unstack(poses, axis=1)]
    stacked_positions = jnp.stack(positions, 1)
    warped = sample_with_border(lax.collapse(neighbours, 0, 2), lax.collapse(stacked_positions, 0, 2))
    return warped.reshape(neighbours.shape)


def photometric_error(images: Array, target: Array, ssim: bool = True) -> Array:
    """Returns the error (..., H, W) between images (..., H, W, 3): L1, or its blend with (1 - SSIM) / 2."""
    # With the channels first, the last axis is a row, which vectorises better than three channels do.
    images = jnp.moveaxis(images, -1, -3)
    target = jnp.moveaxis(target, -1, -3)
    error = jnp.abs(images - target)
    if ssim:
        dissimilarity = ((1 - _ssim_map(images, target)) / 2).clip(0, 1)
        error = _SSIM_WEIGHT * dissimilarity + (1 - _SSIM_WEIGHT) * error
    return sum(jnp.unstack(error, axis=-3), jnp.zeros(())) / 3


def smoothness_loss(disparity: Array, image: Array) -> Array:
    """Returns the edge-aware smoothness penalty of a disparity (B, h, w, 1), given the image (B, h, w, 3)."""
    disparity /= disparity.mean((1, 2), keepdims=True) + 1e-7
    penalty = jnp.zeros(())
    for axis in (1, 2):
        edge_weights = jnp.exp(-jnp.abs(jnp.diff(image, axis=axis)).mean(-1, keepdims=True))
        penalty += (jnp.abs(jnp.diff(disparity, axis=axis)) * edge_weights).mean()
    return penalty


def _ssim_map(a: Array, b: Array) -> Array:
    """Returns the SSIM in the 3x3 window round each pixel of two images (..., H, W) in [0, 1]."""
    # Centred values lose less to rounding in the variances. The luminance term adds the 0.5 back.
    a = a - 0.5
    b = b - 0.5
    mean_a = _box_mean(a)
    mean_b = _box_mean(b)
    covariance = _box_mean(a * b) - mean_a * mean_b
    variance_sum = _box_mean(a**2 + b**2) - mean_a**2 - mean_b**2
    mean_product = (mean_a + 0.5) * (mean_b + 0.5)
    mean_square_sum = (mean_a + 0.5) ** 2 + (mean_b + 0.5) ** 2
    numerator = (2 * mean_product + _SSIM_C1) * (2 * covariance + _SSIM_C2)
    denominator = (mean_square_sum + _SSIM_C1) * (variance_sum + _SSIM_C2)
    return numerator / denominator


def _box_mean(x: Array) -> Array:
    """Returns the mean over 3x3 windows of the last two axes, with reflection at the edges."""
    leading_axes = [(0, 0) for _ in x.shape[:-2]]
    x = jnp.pad(x, [*leading_axes, (1, 1), (1, 1)], "reflect")
    x = x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :]
    return (x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 9
