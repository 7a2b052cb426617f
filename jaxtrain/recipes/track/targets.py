"""What the heads should give for labelled objects, and the heat map that tells of the previous frame's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain.data.ragged import filled
from jaxtrain.recipes.track.geometry import BIN_CENTRES
from jaxtrain.recipes.track.heads import JOINTS
from jaxtrain.recipes.track.objects import Objects

_ATTRIBUTE_GROUPS = np.array([-1, 0, 0, 1, 1, 1, 2, 2, 2])  # By id: none, cycles, pedestrians, vehicles.
_FALSE_SPREAD = 0.05


def radii(sides: np.ndarray) -> np.ndarray:
    """For widths and heights (N, 2): CornerNet's rule at an overlap of 0.7."""
    total, area = sides.sum(1), sides.prod(1)
    return (np.sqrt(1.96 * total**2 + 3.36 * area) - 1.4 * total) / 2


def splat(heat: np.ndarray, x: int, y: int, radius: int) -> None:
    """Raises a map (H, W) to a Gaussian."""
    rows, columns = (
        np.arange(max(c - radius, 0), min(c + radius + 1, n)) for c, n in zip((y, x), heat.shape, strict=True)
    )
    if len(rows) and len(columns):
        region = heat[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        down, across = (np.exp(-18 * (offsets / (2 * radius + 1)) ** 2) for offsets in (rows - y, columns - x))
        np.maximum(region, np.outer(down, across), out=region)


def _radii_of(objects: Objects) -> list[int]:
    return radii(np.ceil(objects.sides).astype(float)).astype(int).tolist()


def _region(heat: np.ndarray, box: np.ndarray) -> np.ndarray:
    left, top, right, bottom = box.astype(int)
    return heat[top : bottom + 1, left : right + 1]


def visible(objects: Objects, size: Sequence[int]) -> Objects:
    """Those that reach into an image of that size, with `box` cut to it and the whole one as `amodal`."""
    objects = objects.having(amodal=objects["box"]).clipped(size)
    return objects.only((objects.sides > 0).all(1))


def prior_map(objects: Objects, centres: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """(H, W, 1), with a peak of each object's size at its centre (N, 2)."""
    heat = np.zeros(size, np.float32)
    for (x, y), radius in zip(centres.astype(int).tolist(), _radii_of(objects), strict=True):
        splat(heat, x, y, radius)
    return heat[..., None]


def noisy_prior(
    objects: Objects, size: Sequence[int], noise: Sequence[float], rng: np.random.Generator
) -> tuple[np.ndarray, Objects]:
    """The map as a tracker might have drawn it, and its objects, with where each `seemed` and if it was `lost`.

    The noise is the spread of the peaks, and the chances of a lost one and of a false one.
    """
    objects, (jitter, lost, false) = visible(objects.only(~objects["crowd"]), size), noise
    seemed, second = (
        objects.middles + rng.normal(0, x, (objects.count, 2)) * objects.sides for x in (jitter, _FALSE_SPREAD)
    )
    kept = rng.random(objects.count) >= lost
    doubled = kept & (rng.random(objects.count) < false)
    peaks = Objects.joined([objects.only(kept), objects.only(doubled)])
    return prior_map(peaks, np.vstack([seemed[kept], second[doubled]]), size), objects.having(seemed=seemed, lost=~kept)


def ignored_regions(objects: Objects, grid: Sequence[int], classes: int) -> np.ndarray:
    """(H, W, classes): 1 where nothing counts as background."""
    heat, ignored = np.zeros((*grid, classes), np.float32), objects.only(objects["ignored"]).clipped(grid)
    for box, label in zip(ignored["box"], ignored["label"], strict=True):
        _region(heat, box)[..., slice(None) if label < 0 else label] = 1
    return heat


def with_peaks(heat: np.ndarray, objects: Objects) -> np.ndarray:
    heat = heat.copy()
    for (x, y), label, radius in zip(
        objects.middles.astype(int).tolist(), objects["label"], _radii_of(objects), strict=True
    ):
        splat(heat[..., label], x, y, radius)
    return heat


def targets(
    objects: Objects, grid: Sequence[int], classes: int, heads: Collection[str], slots: int, earlier: Mapping[int, Any]
) -> dict[str, np.ndarray]:
    """For objects on the grid. `earlier` has the centres that tracks had in the previous frame.

    Objects past the number of slots get their peaks, so that they are not learned as background, and nothing else.
    """
    real = visible(objects.only(~objects["ignored"]), grid)
    result = {"hm": with_peaks(ignored_regions(objects, grid, classes), real)}
    real = real.only(slice(slots))
    cells = real.middles.astype(int)
    rows = {"ind": cells @ [1, grid[1]], "cat": real["label"], "mask": np.ones(real.count)}
    for head, values in _regressed(real, cells, earlier).items():
        if head in heads:
            known = np.isfinite(values)
            rows |= {head: np.where(known, values, 0), f"{head}_mask": known}
    if "rot" in heads:
        known, offsets = np.isfinite(real["alpha"]), real["alpha"][:, None] - BIN_CENTRES
        inside = np.cos(offsets) > -0.5
        rows |= {"rotbin": inside.astype(int), "rotres": np.where(inside, offsets, 0), "rot_mask": known}
    if {"hps", "hm_hp", "hp_offset"} & set(heads):
        result["hm_hp"], joints = _joint_targets(objects, real, cells, grid)
        rows |= joints
    rows = {name: filled(x.astype(np.int32 if x.dtype.kind == "i" else np.float32), slots) for name, x in rows.items()}
    by_joint = rows.keys() & {"hp_ind", "joint", "hm_hp_mask", "hp_offset", "hp_offset_mask"}
    return result | rows | {name: rows[name].reshape(-1, *rows[name].shape[2:]) for name in by_joint}


def _regressed(objects: Objects, cells: np.ndarray, earlier: Mapping[int, Any]) -> dict[str, np.ndarray]:
    """(N, C) for each head that there are labels for; NaN where one is unknown."""
    before = np.reshape([earlier.get(id, [np.nan] * 2) for id in objects["id"].tolist()], (-1, 2))
    values = {"wh": objects.sides, "reg": objects.middles - cells, "tracking": before - cells}
    values |= {"ltrb": objects["box"] - np.tile(cells, 2), "ltrb_amodal": objects["amodal"] - np.tile(cells, 2)}
    values |= {"dep": objects["depth"][:, None]} if "depth" in objects else {}
    values |= {"amodel_offset": objects["centre"] - cells} if "centre" in objects else {}
    values |= {head: objects[name] for head, name in (("dim", "size"), ("velocity", "velocity")) if name in objects}
    if "attribute" in objects:
        ids = objects["attribute"].astype(int)[:, None]
        values["nuscenes_att"] = np.where(_ATTRIBUTE_GROUPS[ids] == _ATTRIBUTE_GROUPS[1:], ids == range(1, 9), np.nan)
    return values


def _joint_targets(
    objects: Objects, real: Objects, cells: np.ndarray, grid: Sequence[int]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The joints' heat map, and rows (N, ...). A hidden joint is regressed and drawn, but is no positive."""
    blanking = objects.only(~objects["crowd"] | (objects["label"] == 0))
    heat = ignored_regions(blanking.having(label=np.full(blanking.count, -1)), grid, JOINTS)
    places, visibility = real["joints"][..., :2], real["joints"][..., 2]
    known = (visibility > 0) & ((places >= 0) & (places < grid[::-1])).all(-1)
    places = np.where(known[..., None], places, 0)
    own_cells, positive = places.astype(int), known & (visibility > 1)
    for row, (box, radius) in enumerate(zip(real["box"], _radii_of(real), strict=True)):
        _region(heat, box)[..., visibility[row] == 0] = 1
        for joint in np.flatnonzero(known[row]):
            x, y = own_cells[row, joint]
            splat(heat[..., joint], x, y, radius)
    rows = {
        "hps": (known[..., None] * (places - cells[:, None])).reshape(-1, 2 * JOINTS),
        "hps_mask": known.repeat(2, 1),
    }
    rows |= {"hp_ind": own_cells @ [1, grid[1]], "joint": known * np.arange(JOINTS), "hm_hp_mask": positive}
    return heat, rows | {"hp_offset": places - own_cells, "hp_offset_mask": np.stack([positive] * 2, -1)}
