"""The heads' training targets, under CenterTrack's names."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxtrain.data.ragged import pad_batch
from jaxtrain.recipes.track.geometry import BIN_CENTRES
from jaxtrain.recipes.track.heads import HEAD_GROUPS, JOINT_COUNT
from jaxtrain.recipes.track.heatmaps import (
    box_region,
    draw_gaussian,
    peak_radii,
    render_ignored_regions,
    with_object_peaks,
)
from jaxtrain.recipes.track.objects import Objects

# The group of each nuScenes attribute, by id: none, then those of cycles, of pedestrians and of vehicles.
_ATTRIBUTE_GROUPS = np.array([-1, 0, 0, 1, 1, 1, 2, 2, 2])
_PER_JOINT_TARGETS = ("hp_ind", "joint", "hm_hp_mask", "hp_offset", "hp_offset_mask")


def make_targets(
    objects: Objects,
    grid_size: Sequence[int],
    class_count: int,
    heads: Collection[str],
    slots: int,
    previous_centres: Mapping[int, np.ndarray],
) -> dict[str, np.ndarray]:
    """Returns the targets of one example.

    Args:
      objects: the labels, in the coordinates of the output grid.
      grid_size: the output grid's height and width.
      class_count: the number of channels of `hm`.
      heads: the heads that need targets.
      slots: the number of rows that per-object targets are padded to. Any further objects get only their Gaussian,
        so that they are not learned as background.
      previous_centres: each track's centre in the previous frame, by id.

    Returns:
      The heatmaps (H, W, C); each object's cell `ind`, class `cat` and `mask`, all (slots,); and each regression head's
      values (slots, C) with its `<head>_mask`. Per-joint targets have `slots * 17` rows.
    """
    positives = objects.select(~objects["ignored"]).visible_in(grid_size)
    targets = {"hm": with_object_peaks(render_ignored_regions(objects, grid_size, class_count), positives)}

    positives = positives.select(slice(slots))
    points = positives.box_centres.astype(int)
    per_object = {"ind": _cell_indices(points, grid_size), "cat": positives["label"], "mask": np.ones(positives.count)}
    for head, values in _regression_targets(positives, points, previous_centres).items():
        if head in heads:
            is_known = np.isfinite(values)
            per_object[head] = np.where(is_known, values, 0)
            per_object[f"{head}_mask"] = is_known
    if "rot" in heads:
        per_object |= _angle_targets(positives["alpha"])
    if any(head in heads for head in HEAD_GROUPS["pose"]):
        targets["hm_hp"] = _joint_heatmap(objects, positives, grid_size)
        per_object |= _joint_targets(positives, points, grid_size)

    for name, values in per_object.items():
        dtype = np.int32 if values.dtype.kind == "i" else np.float32
        padded = pad_batch(values.astype(dtype), slots)
        targets[name] = padded.reshape(-1, *padded.shape[2:]) if name in _PER_JOINT_TARGETS else padded
    return targets


def _cell_indices(points: np.ndarray, grid_size: Sequence[int]) -> np.ndarray:
    """Converts whole points (..., 2) as x, y to `y * width + x`."""
    return points[..., 1] * grid_size[1] + points[..., 0]


def _regression_targets(
    objects: Objects, points: np.ndarray, previous_centres: Mapping[int, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns the values (N, C) of each regression head that has labels, with NaN where a value is unknown."""
    unknown = np.full(2, np.nan)
    previous = np.reshape([previous_centres.get(track_id, unknown) for track_id in objects["id"].tolist()], (-1, 2))
    targets = {
        "wh": objects.box_sizes,
        "reg": objects.box_centres - points,
        "tracking": previous - points,
        "ltrb": objects["box"] - np.tile(points, 2),
        "ltrb_amodal": objects["amodal"] - np.tile(points, 2),
    }
    if "depth" in objects:
        targets["dep"] = objects["depth"][:, None]
    if "centre" in objects:
        targets["amodel_offset"] = objects["centre"] - points
    if "size" in objects:
        targets["dim"] = objects["size"]
    if "velocity" in objects:
        targets["velocity"] = objects["velocity"]
    if "attribute" in objects:
        attribute_ids = objects["attribute"].astype(int)[:, None]
        one_hot = attribute_ids == np.arange(1, len(_ATTRIBUTE_GROUPS))
        in_same_group = _ATTRIBUTE_GROUPS[attribute_ids] == _ATTRIBUTE_GROUPS[1:]
        targets["nuscenes_att"] = np.where(in_same_group, one_hot, np.nan)
    return targets


def _angle_targets(alphas: np.ndarray) -> dict[str, np.ndarray]:
    """Returns which of the two bins hold each observation angle (N,), and its residuals from their centres."""
    residuals = alphas[:, None] - BIN_CENTRES
    in_bin = np.cos(residuals) > -0.5  # A bin reaches 120 degrees to either side.
    return {"rotbin": in_bin.astype(int), "rotres": np.where(in_bin, residuals, 0), "rot_mask": np.isfinite(alphas)}


def _labelled_joints(objects: Objects, grid_size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the joints' positions (N, 17, 2), and whether each is labelled and on the grid. The others are at 0."""
    positions, visibility = objects["joints"][..., :2], objects["joints"][..., 2]
    is_on_grid = ((positions >= 0) & (positions < grid_size[::-1])).all(-1)
    is_labelled = (visibility > 0) & is_on_grid
    return np.where(is_labelled[..., None], positions, 0), is_labelled


def _joint_heatmap(objects: Objects, positives: Objects, grid_size: Sequence[int]) -> np.ndarray:
    """Returns the heatmap (H, W, 17). An unlabelled joint makes its object's box an ignored region in its channel."""
    # Ignored objects hide every joint, except for crowds of another class than the first, which is the person.
    hiding = objects.select(~objects["crowd"] | (objects["label"] == 0))
    heatmap = render_ignored_regions(hiding.with_columns(label=np.full(hiding.count, -1)), grid_size, JOINT_COUNT)
    positions, is_labelled = _labelled_joints(positives, grid_size)
    visibility = positives["joints"][..., 2]
    for row, (box, radius) in enumerate(zip(positives["box"], peak_radii(positives), strict=True)):
        box_region(heatmap, box)[..., visibility[row] == 0] = 1
        for joint in np.flatnonzero(is_labelled[row]):
            x, y = positions[row, joint].astype(int)
            draw_gaussian(heatmap[..., joint], x, y, radius)
    return heatmap


def _joint_targets(objects: Objects, points: np.ndarray, grid_size: Sequence[int]) -> dict[str, np.ndarray]:
    """Returns the pose heads' targets (N, ...). An occluded joint is regressed, but is no positive of the heatmap."""
    positions, is_labelled = _labelled_joints(objects, grid_size)
    joint_points = positions.astype(int)
    is_positive = is_labelled & (objects["joints"][..., 2] > 1)
    offsets = is_labelled[..., None] * (positions - points[:, None])
    return {
        "hps": offsets.reshape(-1, 2 * JOINT_COUNT),
        "hps_mask": is_labelled.repeat(2, 1),
        "hp_ind": _cell_indices(joint_points, grid_size),
        "joint": is_labelled * np.arange(JOINT_COUNT),
        "hm_hp_mask": is_positive,
        "hp_offset": positions - joint_points,
        "hp_offset_mask": np.stack([is_positive] * 2, -1),
    }
