"""Pinhole cameras and rigid motion, in float32. A `camera` holds intrinsics (B, 3, 3), with integer pixel centres."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxtrain.nn.warp import pixel_positions, sample

_exact_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)  # TF32 is coarse enough to shift pixels.


def pose_matrix(pose: Array, inverted: bool = False) -> Array:
    """Converts an axis-angle rotation and a translation (..., 6) to a rigid transform (..., 4, 4), or its inverse."""
    angle = jnp.sqrt((pose[..., :3] ** 2).sum(-1, keepdims=True) + 1e-20)
    axis = pose[..., :3] / (angle + 1e-7)
    angle = angle[..., None]
    translation = pose[..., 3:, None]

    # This is Rodrigues' rotation formula.
    outer_product = axis[..., None] * axis[..., None, :]
    cross_matrix = jnp.cross(jnp.eye(3), axis[..., None, :])
    rotation = jnp.cos(angle) * jnp.eye(3) + jnp.sin(angle) * cross_matrix + (1 - jnp.cos(angle)) * outer_product
    if inverted:
        inverse_rotation = rotation.mT
        translation = -_exact_einsum("...ji,...jk->...ik", rotation, translation)
        rotation = inverse_rotation
    last_row = jnp.broadcast_to(jnp.eye(4)[3:], (*pose.shape[:-1], 1, 4))
    return jnp.concatenate([jnp.concatenate([rotation, translation], -1), last_row], -2)


def disparity_to_depth(disparity: Array, depth_range: Sequence[float]) -> Array:
    """Maps a disparity of 0 to the greatest depth, and 1 to the least."""
    min_depth, max_depth = depth_range
    return 1 / (1 / max_depth + (1 / min_depth - 1 / max_depth) * disparity)


def backproject(depth: Array, camera: Array) -> Array:
    """Returns the 3D point (B, H, W, 3) of each pixel of a depth map (B, H, W, 1), in the camera's coordinates."""
    focal_lengths = camera[:, (0, 1), (0, 1)][:, None, None]
    principal_point = camera[:, :2, 2][:, None, None]
    xy = depth * (pixel_positions(*depth.shape[1:3]) - principal_point) / focal_lengths
    return jnp.concatenate([xy, depth], -1)


def project(points: Array, camera: Array, pose: Array) -> Array:
    """Returns the pixel positions (B, H, W, 2) of 3D points (B, H, W, 3), after the rigid transform (B, 4, 4)."""
    projection = _exact_einsum("bij,bjk->bik", camera, pose[:, :3])
    homogeneous = _exact_einsum("bij,bhwj->bhwi", projection[..., :3], points) + projection[:, None, None, :, 3]
    return homogeneous[..., :2] / (homogeneous[..., 2:] + 1e-7)


def sample_with_border(images: Array, positions: Array) -> Array:
    """Samples images (B, H, W, C) bilinearly at positions (B, h, w, 2). Those outside take the border's value."""
    height, width = images.shape[1:3]
    values, _ = sample(images, positions.clip(0, jnp.array((width, height)) - 1))
    return values
