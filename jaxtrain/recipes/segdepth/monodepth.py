"""The self-supervised depth loss of Godard et al. (2019): a frame must look like its neighbours, warped onto it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.nn.extremes import smaller
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.segdepth.geometry import as_depth, clamped_sample, points_at, projected

_SSIM_SHARE, _STABILISERS, _TIE_BREAK = 0.85, (1e-4, 9e-4), 1e-5


def _box_mean(x: Array) -> Array:
    """Over 3x3 of the last two axes, mirrored at the edges."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 1)] * 2, "reflect")
    x = x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :]
    return (x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 9


def photometric_error(images: Array, target: Array, ssim: bool = True) -> Array:
    """(..., H, W, 3) -> (..., H, W)."""
    a, b = jnp.moveaxis(images, -1, -3), jnp.moveaxis(target, -1, -3)  # Rows vectorise, and three channels do not.
    error = jnp.abs(a - b)
    if ssim:
        a, b = a - 0.5, b - 0.5  # The variances then lose less to rounding.
        (ours, theirs), (low, high) = map(_box_mean, (a, b)), _STABILISERS
        covariance, variances = _box_mean(a * b) - ours * theirs, _box_mean(a**2 + b**2) - ours**2 - theirs**2
        product, squares = (ours + 0.5) * (theirs + 0.5), (ours + 0.5) ** 2 + (theirs + 0.5) ** 2
        similarity = (2 * product + low) * (2 * covariance + high) / ((squares + low) * (variances + high))
        error = _SSIM_SHARE * ((1 - similarity) / 2).clip(0, 1) + (1 - _SSIM_SHARE) * error
    return sum(jnp.unstack(error, axis=-3), jnp.zeros(())) / 3


def smoothness(disparity: Array, image: Array) -> Array:
    """Of (B, h, w, 1), except across the edges of the image at that size."""
    disparity /= disparity.mean((1, 2), keepdims=True) + 1e-7
    flatness = (jnp.exp(-jnp.abs(jnp.diff(image, axis=axis)).mean(-1, keepdims=True)) for axis in (1, 2))
    return sum(
        ((jnp.abs(jnp.diff(disparity, axis=axis)) * x).mean() for axis, x in enumerate(flatness, 1)), jnp.zeros(())
    )


def warped_neighbours(depth: Array, neighbours: Array, camera: Array, motions: Array) -> Array:
    """(B, 2, H, W, 3): each, as the middle frame would see it."""
    positions = [projected(points_at(depth, camera), camera, motion) for motion in jnp.unstack(motions, axis=1)]
    flat = (lax.collapse(x, 0, 2) for x in (neighbours, jnp.stack(positions, 1)))
    return clamped_sample(*flat).reshape(neighbours.shape)


def losses_by_scale(
    settings: ConfigDict,
    disparities: Sequence[Array],
    pyramid: Sequence[Array],
    neighbours: Array,
    camera: Array,
    motions: Array,
    keys: Array | None = None,
) -> Array:
    """(scales,). The pyramid is the middle frame at each scale. With keys (B,), noise breaks ties."""

    def errors(frames: Array) -> Array:
        return photometric_error(frames, pyramid[0][:, None], settings.ssim)

    def of_both(errors: Array) -> Array:
        return errors.mean(1) if settings.average else smaller(errors[:, 0], errors[:, 1])

    unmoved = errors(neighbours)
    if keys is not None:
        unmoved += _TIE_BREAK * jax.vmap(lambda key: jax.random.normal(key, unmoved.shape[1:]))(keys)

    def reprojection(disparity: Array) -> Array:
        least = of_both(errors(warped_neighbours(as_depth(disparity, settings.depths), neighbours, camera, motions)))
        return (smaller(least, of_both(unmoved)) if settings.automask else least).mean()

    scales = list(zip(disparities, pyramid, strict=False))
    whole = jnp.stack([bilinear(disparity, neighbours.shape[2:4], aligned=False) for disparity, _ in scales])
    rough = jnp.stack([smoothness(*pair) / 2**scale for scale, pair in enumerate(scales)])
    return jax.vmap(reprojection)(whole) + settings.smoothness * rough
