"""Reading images between their pixels. Pixel centres lie on whole numbers, and all outside an image is zero."""

import jax.numpy as jnp
from jax import Array, lax


def corners(positions: Array, height: int, width: int) -> tuple[Array, Array]:
    """For (..., B, H, W, 2) as y, x: the rows of the flattened maps round each, and their shares, (..., 4, B, H, W).

    The shares come from the floor, because those from distances have no gradient at whole numbers, where offsets start.
    """
    low = jnp.floor(positions)
    steps = jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]])[:, None, None, None]
    cells, past = jnp.expand_dims(low, -5) + steps, jnp.expand_dims(positions - low, -5)
    last = jnp.array([height - 1, width - 1])
    shares = jnp.where(steps, past, 1 - past) * ((cells >= 0) & (cells <= last))
    y, x = jnp.unstack(cells.astype(jnp.int32).clip(0, last), axis=-1)
    first = jnp.arange(positions.shape[-4])[:, None, None] * height
    return (first + y) * width + x, shares[..., 0] * shares[..., 1]


def blended(flat: Array, rows: Array, shares: Array) -> Array:
    """(N, C): the sum of the four rows of `flat` that `corners` names for each of N positions."""
    pairs = zip(rows.reshape(4, -1), shares.reshape(4, -1, 1), strict=True)
    taps = [flat.at[row].get(mode="promise_in_bounds", wrap_negative_indices=False) * share for row, share in pairs]
    return sum(taps[1:], taps[0])


def sample(images: Array, positions: Array) -> tuple[Array, Array]:
    """Images (B, H, W, C) at float32 positions (B, h, w, 2) as x, y; and the share (B, h, w, 1) that lay inside."""
    rows, shares = corners(positions[..., ::-1], *images.shape[1:3])
    values = blended(images.reshape(-1, images.shape[-1]), rows, shares)
    return values.astype(images.dtype).reshape(*positions.shape[:3], -1), shares.sum(0)[..., None]


def pixel_positions(height: int, width: int) -> Array:
    """(H, W, 2) as x, y."""
    return jnp.stack(jnp.indices((height, width), jnp.float32)[::-1], -1)


def warp(images: Array, flow: Array) -> tuple[Array, Array]:
    """`sample` where a flow (B, H, W, 2), in pixels, points. The share is the validity mask."""
    return sample(images, pixel_positions(*flow.shape[1:3]) + flow.astype(jnp.float32))


def shifts(x: Array, size: int, axis: int) -> list[Array]:
    """What each place of a centred window along an axis sees."""
    padded = jnp.pad(x, [(size // 2 * (own == axis),) * 2 for own in range(x.ndim)])
    return [lax.slice_in_dim(padded, first, first + x.shape[axis], axis=axis) for first in range(size)]


def neighbourhoods(x: Array, size: int) -> Array:
    """(B, H, W) -> (B, H, W, size * size), row by row."""
    return jnp.concatenate(shifts(jnp.stack(shifts(x, size, 2), -1), size, 1), -1)
