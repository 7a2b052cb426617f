"""CenterFusion's radar features: pillar expansion and frustum association.

Radar points are (N, 5) as x, y, z, vx, vz in the camera's coordinates. Radar maps are (H, W, 3) on the output grid, as
z, vx, vz.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.recipes.track.geometry import (
    cuboid_corners,
    decode_observation_angles,
    project,
    ray_angles,
    transform_points,
)
from jaxtrain.recipes.track.heads import Outputs, decode_depth

_FEATURE_RADIUS = 0.15  # An object's radar feature reaches this fraction of its box's size from the box's centre.


@dataclass(frozen=True)
class RadarSettings:
    """The config's `model.radar` section."""

    enabled: bool
    max_distance: float
    pillar: tuple[float, float, float]
    depth_unit: float
    widen: bool


def points_in_view(points: np.ndarray, calib: np.ndarray, image_size: Sequence[int], max_distance: float) -> np.ndarray:
    """Returns the points within `max_distance` that project into an image of that height and width."""
    height, width = image_size[:2]
    points = points[(points[:, 2] > 0) & (points[:, 2] <= max_distance)]
    pixels = project(points[:, :3], calib)
    return points[((pixels > 1) & (pixels < [width - 1, height - 1])).all(1)]


def render_pillars(
    points: np.ndarray, calib: np.ndarray, to_grid: np.ndarray, grid_size: Sequence[int], pillar_size: Sequence[float]
) -> np.ndarray:
    """Returns a radar map in which a pillar of that height, width and length stands on each point, nearest on top."""

    def project_to_grid(positions: np.ndarray) -> tuple[np.ndarray, Any]:
        on_grid = transform_points(project(positions, calib), to_grid)
        return on_grid, ((on_grid > 0) & (on_grid < grid_size[::-1])).all(-1)

    pillar_map = np.zeros((*grid_size, 3), np.float32)
    if not len(points):
        return pillar_map
    far_to_near = np.argsort(points[:, 2], kind="stable")[::-1]
    positions, values = points[far_to_near, :3], points[far_to_near, 2:]
    bases, is_visible = project_to_grid(positions)
    corners, is_on_grid = project_to_grid(cuboid_corners(positions, np.array([pillar_size]), np.zeros(1)))
    # As in the original, only the corners that fall on the grid count towards a pillar's width and height.
    visible_corners = np.ma.array(corners, mask=np.stack([~is_on_grid] * 2, -1))
    extents = np.ptp(visible_corners.T, 1).filled(0).T
    bounds = np.hstack([bases - extents * [0.5, 1], bases + extents * [0.5, 0]]).clip(0).round().astype(int)
    for (left, top, right, bottom), value in zip(bounds[is_visible], values[is_visible], strict=True):
        pillar_map[top:bottom, left:right] = value
    return pillar_map


def frustum_margins(boxes: Any, sizes: Any, alphas: Any, calib: Any) -> Any:
    """Returns how far (N,) from an object's depth a radar point may lie and still belong to it.

    The published weights depend on two oddities of the original: the factor, and that a column of the output grid is
    combined with the full-size frame's camera.
    """
    xp = boxes.__array_namespace__()
    yaws = alphas + ray_angles((boxes[:, 0] + boxes[:, 2]) / 2, calib)
    widths, lengths = sizes[:, 1], sizes[:, 2]
    return 0.75 * (abs(lengths * xp.sin(yaws)) + abs(widths * xp.cos(yaws)))


def associate(pillar_map: Any, boxes: Any, depths: Any, margins: Any, depth_unit: float) -> Any:
    """Returns a radar map that holds, round the centre of each box (N, 4), the nearest pillar in the box's frustum.

    Later boxes cover earlier ones. The arrays are NumPy's in the loader and JAX's in the model.
    """
    xp = pillar_map.__array_namespace__()
    grid_size = pillar_map.shape[:2]
    pillars = pillar_map.reshape(-1, 3)
    pillar_depths = pillars[:, 0]

    in_box = _rectangle_masks(xp.floor(boxes[:, :2]), xp.ceil(boxes[:, 2:]), grid_size)
    in_frustum = in_box & (pillar_depths > 0) & (abs(pillar_depths - depths[:, None]) < margins[:, None])
    nearest_cells = xp.where(in_frustum, pillar_depths, np.inf).argmin(1)
    box_features = pillars[nearest_cells] / np.array([depth_unit, 1, 1], np.float32)

    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    radii = _FEATURE_RADIUS * (boxes[:, 2:] - boxes[:, :2])
    # The original paints one more column on the right.
    is_covered = _rectangle_masks(xp.trunc(centres - radii), xp.trunc(centres + radii) + np.array([1, 0]), grid_size)
    is_covered = is_covered & in_frustum.any(1)[:, None]
    box_numbers = np.arange(1, len(boxes) + 1)[:, None]
    last_box_number = (is_covered * box_numbers).max(0, initial=0)  # It is 0 where no box covers a cell.
    features_by_number = xp.concatenate([xp.zeros((1, 3), np.float32), box_features])
    return features_by_number[last_box_number].reshape(pillar_map.shape)


def _rectangle_masks(top_left: Any, bottom_right: Any, grid_size: Sequence[int]) -> Any:
    """Returns flat masks (N, H * W) of the rectangles between inclusive corners (N, 2) as x, y."""
    height, width = grid_size
    columns, rows = np.arange(width), np.arange(height)
    in_columns = (top_left[:, 0, None] <= columns) & (bottom_right[:, 0, None] >= columns)
    in_rows = (top_left[:, 1, None] <= rows) & (bottom_right[:, 1, None] >= rows)
    return (in_rows[:, :, None] & in_columns[:, None]).reshape(-1, height * width)


def associate_with_predictions(
    outputs: Outputs, pillar_maps: Array, calibs: Array, top_k: int, depth_unit: float
) -> Array:
    """Returns radar maps (B, H, W, 3) for the objects at the heatmap's `top_k` highest cells, peaks or not."""
    heatmap = outputs.heatmaps["hm"]
    _, height, width, class_count = heatmap.shape
    _, flat_indices = lax.top_k(lax.collapse(heatmap, 1), min(top_k, height * width * class_count))
    cells = flat_indices // class_count
    values = outputs.at(cells)

    rows, columns = jnp.divmod(cells, width)
    centres = jnp.stack([columns, rows], -1) + 0.5
    half_sizes = values["wh"].clip(0) / 2
    boxes = jnp.concatenate([centres - half_sizes, centres + half_sizes], -1)
    margins = jax.vmap(frustum_margins)(boxes, values["dim"], decode_observation_angles(values["rot"]), calibs)
    depths = decode_depth(values["dep"][..., 0])
    return jax.vmap(partial(associate, depth_unit=depth_unit))(pillar_maps, boxes, depths, margins)
