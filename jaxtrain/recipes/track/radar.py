"""CenterFusion's radar features: pillars, and their association with objects. Channels are z, vx and vz."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.recipes.track.geometry import bearing, cuboids, moved, observation_angles, projected
from jaxtrain.recipes.track.heads import Outputs, metres

_PAINTED = 0.15  # Of a box's sides, on either side of its middle.


def in_view(points: np.ndarray, calib: np.ndarray, source: Sequence[int], reach: float) -> np.ndarray:
    """Of points (N, 5) as x, y, z, vx, vz, those that appear in a frame of that height and width."""
    points = points[(points[:, 2] > 0) & (points[:, 2] <= reach)]
    pixels = projected(points[:, :3], calib)
    return points[((pixels > 1) & (pixels < [source[1] - 1, source[0] - 1])).all(1)]


def pillars(
    points: np.ndarray, calib: np.ndarray, to_grid: np.ndarray, grid: Sequence[int], size: Sequence[float]
) -> np.ndarray:
    """(H, W, 3): each point as a cuboid of that size would appear, the nearest on top."""

    def on_grid(places: np.ndarray) -> tuple[np.ndarray, Any]:
        cells = moved(projected(places, calib), to_grid)
        return cells, ((cells > 0) & (cells < grid[::-1])).all(-1)

    points, painted = points[np.argsort(points[:, 2], kind="stable")[::-1]], np.zeros((*grid, 3), np.float32)
    feet, seen = on_grid(points[:, :3])
    corners, inside = on_grid(cuboids(points[:, :3], np.array([size]), np.zeros(1)))
    sides = np.ptp(np.ma.array(corners, mask=np.stack([~inside] * 2, -1)).T, 1).filled(0).T if len(points) else feet
    bounds = np.hstack([feet - sides * [0.5, 1], feet + sides * [0.5, 0]]).clip(0).round().astype(int)
    for (left, top, right, bottom), values in zip(bounds[seen], points[seen, 2:], strict=True):
        painted[top:bottom, left:right] = values
    return painted


def depth_margins(boxes: Any, sizes: Any, alphas: Any, calib: Any) -> Any:
    """How far from its depth an object's points may lie.

    The published weights depend on the factor, and on a column of the grid meeting the whole frame's camera.
    """
    xp, yaws = boxes.__array_namespace__(), alphas + bearing((boxes[:, 0] + boxes[:, 2]) / 2, calib)
    return 0.75 * (abs(sizes[:, 2] * xp.sin(yaws)) + abs(sizes[:, 1] * xp.cos(yaws)))


def matched(painted: Any, boxes: Any, depths: Any, margins: Any, unit: float) -> Any:
    """(H, W, 3): in the middle of each box (N, 4), the nearest pillar in its frustum. Later boxes lie on top.

    It takes NumPy's arrays in the loader, and JAX's in the model.
    """
    xp, (height, width, _) = painted.__array_namespace__(), painted.shape

    def within(first: Any, last: Any) -> Any:
        """(N, H * W), from corners (N, 2)."""
        sides = enumerate((np.arange(width), np.arange(height)))
        columns, rows = ((first[:, axis, None] <= x) & (last[:, axis, None] >= x) for axis, x in sides)
        return (rows[:, :, None] & columns[:, None]).reshape(-1, height * width)

    values = painted.reshape(-1, 3)
    candidates = within(xp.floor(boxes[:, :2]), xp.ceil(boxes[:, 2:])) & (values[:, 0] > 0)
    candidates &= abs(values[:, 0] - depths[:, None]) < margins[:, None]
    nearest = values[xp.where(candidates, values[:, 0], np.inf).argmin(1)] / np.array([unit, 1, 1], np.float32)
    middles, radii = (boxes[:, :2] + boxes[:, 2:]) / 2, _PAINTED * (boxes[:, 2:] - boxes[:, :2])
    covers = within(xp.trunc(middles - radii), xp.trunc(middles + radii) + np.array([1, 0]))
    owners = ((covers & candidates.any(1)[:, None]) * np.arange(1, len(boxes) + 1)[:, None]).max(0, initial=0)
    return xp.concatenate([xp.zeros((1, 3), np.float32), nearest])[owners].reshape(painted.shape)


def matched_to_outputs(config: ConfigDict, outputs: Outputs, inputs: Mapping[str, Array]) -> Array:
    """(B, H, W, 3), for the objects at the heat map's highest cells, be they peaks or not."""
    heat = outputs.maps["hm"]
    cells = lax.top_k(lax.collapse(heat, 1), min(config.test.top_k, heat[0].size))[1] // heat.shape[3]
    values, middles = outputs.at(cells), jnp.stack(jnp.divmod(cells, heat.shape[2])[::-1], -1) + 0.5
    boxes = jnp.concatenate([middles + sign * values["wh"].clip(0) / 2 for sign in (-1, 1)], -1)
    margins = jax.vmap(depth_margins)(boxes, values["dim"], observation_angles(values["rot"]), inputs["calib"])
    each = jax.vmap(partial(matched, unit=config.model.radar.depth_unit))
    return each(inputs["pc_dep"], boxes, metres(values["dep"][..., 0]), margins)
