"""Bilinear sampling and warping. Pixel centres lie on integer coordinates, and everything outside an image is zero."""

import jax.numpy as jnp
from jax import Array, lax


def bilinear_corners(positions: Array, height: int, width: int) -> tuple[Array, Array]:
    """Returns the indices and the bilinear weights of the four pixels around each position, both (..., 4, B, h, w).

    `positions` is (..., B, h, w, 2), as y and x. The indices are into images that are flattened to (B * H * W, C).
    """
    # The weights come from the fractional part. Those from `abs` of a distance would have no gradient at integer
    # positions, which is where learned offsets start.
    top_left = jnp.floor(positions)
    steps = jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]])[:, None, None, None]
    corners = jnp.expand_dims(top_left, -5) + steps
    fraction = jnp.expand_dims(positions - top_left, -5)
    last_pixel = jnp.array([height - 1, width - 1])
    axis_weights = jnp.where(steps, fraction, 1 - fraction) * ((corners >= 0) & (corners <= last_pixel))
    y, x = jnp.unstack(corners.astype(jnp.int32).clip(0, last_pixel), axis=-1)
    first_rows = jnp.arange(positions.shape[-4])[:, None, None] * height
    return (first_rows + y) * width + x, axis_weights[..., 0] * axis_weights[..., 1]


def blend_corners(pixels: Array, indices: Array, weights: Array) -> Array:
    """Returns the samples (B * h * w, C) of `pixels` (B * H * W, C), given the results of `bilinear_corners`."""
    terms = [
        pixels.at[corner_indices].get(mode="promise_in_bounds", wrap_negative_indices=False) * corner_weights
        for corner_indices, corner_weights in zip(indices.reshape(4, -1), weights.reshape(4, -1, 1), strict=True)
    ]
    return sum(terms[1:], terms[0])


def sample(images: Array, positions: Array) -> tuple[Array, Array]:
    """Samples images (B, H, W, C) bilinearly at float32 positions (B, h, w, 2), which are x and y.

    Returns the samples (B, h, w, C) and a validity mask (B, h, w, 1), which is the weight that fell inside the image.
    """
    indices, weights = bilinear_corners(positions[..., ::-1], *images.shape[1:3])
    samples = blend_corners(images.reshape(-1, images.shape[-1]), indices, weights)
    return samples.astype(images.dtype).reshape(*positions.shape[:3], -1), weights.sum(0)[..., None]


def pixel_positions(height: int, width: int) -> Array:
    """Returns the x and y of each pixel, float32 (H, W, 2)."""
    return jnp.stack(jnp.indices((height, width), jnp.float32)[::-1], -1)


def warp(images: Array, flow: Array) -> tuple[Array, Array]:
    """Warps images (B, H, W, C) backwards by a flow (B, H, W, 2) in pixels. Also returns the validity (B, H, W, 1)."""
    return sample(images, pixel_positions(*flow.shape[1:3]) + flow.astype(jnp.float32))


def shifted_copies(x: Array, size: int, axis: int) -> list[Array]:
    """Returns x shifted along an axis by each offset of a centred window of `size`, with zero padding."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (size // 2, size // 2)
    padded = jnp.pad(x, padding)
    return [lax.slice_in_dim(padded, start, start + x.shape[axis], axis=axis) for start in range(size)]


def neighbourhoods(x: Array, size: int) -> Array:
    """Returns the zero-padded window around each pixel of (B, H, W), as (B, H, W, size * size) in row-major order."""
    window_rows = jnp.stack(shifted_copies(x, size, axis=2), -1)
    return jnp.concatenate(shifted_copies(window_rows, size, axis=1), -1)
