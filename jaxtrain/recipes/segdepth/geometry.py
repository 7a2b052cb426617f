"""Cameras and their motion, in float32. A camera is (3, 3), with pixel centres on whole numbers."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.warp import pixel_positions, sample

_product = partial(jnp.einsum, precision=lax.Precision.HIGHEST)  # TF32 would shift pixels.


def rigid_motion(pose: Array, inverted: bool = False) -> Array:
    """An axis-angle and a translation (..., 6) -> (..., 4, 4)."""
    angle = jnp.sqrt((pose[..., :3] ** 2).sum(-1, keepdims=True) + 1e-20)
    axis, angle, shift = pose[..., :3] / (angle + 1e-7), angle[..., None], pose[..., 3:, None]
    along, across = axis[..., None] * axis[..., None, :], jnp.cross(jnp.eye(3), axis[..., None, :])
    rotation = jnp.cos(angle) * jnp.eye(3) + jnp.sin(angle) * across + (1 - jnp.cos(angle)) * along
    if inverted:
        rotation, shift = rotation.mT, -_product("...ji,...jk->...ik", rotation, shift)
    last_row = jnp.broadcast_to(jnp.eye(4)[3:], (*pose.shape[:-1], 1, 4))
    return jnp.concatenate([jnp.concatenate([rotation, shift], -1), last_row], -2)


def as_depth(disparity: Array, limits: Sequence[float]) -> Array:
    return 1 / (1 / limits[1] + (1 / limits[0] - 1 / limits[1]) * disparity)


def points_at(depth: Array, camera: Array) -> Array:
    """(B, H, W, 1) -> (B, H, W, 3) in the camera's axes."""
    focal, centre = (x[:, None, None] for x in (camera[:, (0, 1), (0, 1)], camera[:, :2, 2]))
    return jnp.concatenate([depth * (pixel_positions(*depth.shape[1:3]) - centre) / focal, depth], -1)


def projected(points: Array, camera: Array, motion: Array) -> Array:
    """(B, H, W, 2): where the camera sees the points after its motion (B, 4, 4)."""
    matrix = _product("bij,bjk->bik", camera, motion[:, :3])
    seen = _product("bij,bhwj->bhwi", matrix[..., :3], points) + matrix[:, None, None, :, 3]
    return seen[..., :2] / (seen[..., 2:] + 1e-7)


def clamped_sample(images: Array, positions: Array) -> Array:
    return sample(images, positions.clip(0, jnp.array(images.shape[2:0:-1]) - 1))[0]
