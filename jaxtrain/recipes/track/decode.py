"""Decoding the heads' outputs into objects. Peaks are found on the device, and the rest runs on the host."""

from collections.abc import Mapping

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.fusion import fusion_barrier
from jaxtrain.recipes.track.geometry import (
    bottom_to_centre,
    decode_observation_angles,
    ray_angles,
    unproject,
    wrap_angles,
)
from jaxtrain.recipes.track.heads import BOX_3D_HEADS, JOINT_COUNT, Outputs, decode_depth
from jaxtrain.recipes.track.objects import FLIPPED_JOINTS, Objects

_MIN_JOINT_SCORE = 0.2
_FLIP_AVERAGED_HEADS = ("hm", "wh", "dep", "dim", "amodel_offset", "hm_hp", "hps")
# The heads whose values become a column of `Objects` as they are.
_COLUMN_BY_HEAD = {"tracking": "tracking", "dim": "size", "velocity": "velocity", "nuscenes_att": "attributes"}


def activate(outputs: Outputs) -> Outputs:
    """Converts logits to probabilities and depths to metres.

    History attention's two heatmaps become one, and CenterFusion's secondary heads replace the primary ones.
    """

    def at(cells: Array) -> dict[str, Array]:
        values = outputs.at(cells)
        for name in ("dep", "rot"):
            if f"{name}_sec" in values:
                values[name] = values.pop(f"{name}_sec")
        if "dep" in values:
            values["dep"] = decode_depth(values["dep"])
        return values

    heatmaps = jax.tree.map(jax.nn.sigmoid, outputs.heatmaps)
    if "hm_old" in heatmaps:
        heatmaps["hm"] = jnp.maximum(heatmaps.pop("hm_old"), heatmaps.pop("hm_new"))
    return Outputs(heatmaps, at)


def average_with_flipped(outputs: Outputs) -> Outputs:
    """Reduces the outputs for a frame and its flipped copy, a batch of two, to a batch of one."""
    width = outputs.heatmaps["hm"].shape[2]

    def average(head: str, plain: Array, flipped: Array) -> Array:
        return (plain + _unflip_channels(head, flipped)) / 2 if head in _FLIP_AVERAGED_HEADS else plain

    def at(cells: Array) -> dict[str, Array]:
        flipped_cells = cells + width - 1 - 2 * (cells % width)
        both = outputs.at(jnp.concatenate([cells, flipped_cells]))
        return {head: average(head, values[:1], values[1:]) for head, values in both.items()}

    heatmaps = {head: average(head, maps[:1], maps[1:, :, ::-1]) for head, maps in outputs.heatmaps.items()}
    return Outputs(heatmaps, at)


def _unflip_channels(head: str, values: Array) -> Array:
    """Undoes what a flip does to a head's channels: it negates x offsets, and swaps left and right joints."""
    negate_x = np.array([-1, 1])
    if head == "amodel_offset":
        return values * negate_x
    if head == "hm_hp":
        return values[..., FLIPPED_JOINTS]
    if head == "hps":
        joints = values.reshape(-1, JOINT_COUNT, 2)
        return (joints[:, FLIPPED_JOINTS] * negate_x).reshape(values.shape)
    return values


def top_peaks(outputs: Outputs, top_k: int) -> dict[str, Array]:
    """Returns the K highest peaks of activated outputs.

    Returns:
      Each peak's `score`, `label` and `point` with the regression heads' values there, all (B, K, ...). With a joint
      heatmap, also each joint's own peaks as `joint_score` (B, 17, K) and `joint_position` (B, 17, K, 2).
    """
    batch_size, height, width, class_count = outputs.heatmaps["hm"].shape
    top_k = min(top_k, height * width)
    peak_map = _keep_local_maxima(outputs.heatmaps["hm"])
    scores, flat_indices = lax.top_k(peak_map.reshape(batch_size, -1), top_k)
    cells, labels = jnp.divmod(flat_indices, class_count)
    peaks = outputs.at(cells) | {"score": scores, "label": labels, "point": _cell_points(cells, width)}

    if "hm_hp" in outputs.heatmaps:
        joint_peak_map = lax.collapse(_keep_local_maxima(outputs.heatmaps["hm_hp"]), 1, 3)
        joint_scores, joint_cells = lax.top_k(joint_peak_map.swapaxes(1, 2), top_k)
        values = outputs.at(joint_cells.reshape(batch_size, -1))
        offsets = values["hp_offset"].reshape(*joint_cells.shape, 2) if "hp_offset" in values else 0.5
        peaks["joint_score"] = joint_scores
        peaks["joint_position"] = _cell_points(joint_cells, width) + offsets
    return peaks


def _keep_local_maxima(heatmap: Array) -> Array:
    """Zeroes every cell that is not the maximum of its 3x3 neighbourhood, which takes the place of NMS."""
    heatmap = fusion_barrier(heatmap)  # If XLA computed it twice, rounding could break the test for equality.
    return jnp.where(heatmap == nn.max_pool(heatmap, (3, 3), padding="SAME"), heatmap, 0)


def _cell_points(cells: Array, width: int) -> Array:
    return jnp.stack([cells % width, cells // width], -1).astype(jnp.float32)


def peaks_to_objects(peaks: Mapping[str, np.ndarray]) -> Objects:
    """Converts one frame's peaks to objects in the coordinates of the output grid."""
    points = peaks["point"]
    objects = Objects(score=peaks["score"], label=peaks["label"], point=points)
    if "ltrb" in peaks:
        objects["box"] = np.tile(points, 2) + peaks["ltrb"]
    else:
        centres = points + peaks.get("reg", 0.5)
        half_sizes = np.maximum(peaks.get("wh", 0), 0) / 2
        objects["box"] = np.hstack([centres - half_sizes, centres + half_sizes])
    if "hps" in peaks:
        objects.update(_decode_poses(objects, peaks))
    if "ltrb_amodal" in peaks:  # Joints snap within the visible box, so the amodal one replaces it only now.
        objects["box"] = np.tile(points, 2) + peaks["ltrb_amodal"]
    objects.update({column: peaks[head] for head, column in _COLUMN_BY_HEAD.items() if head in peaks})
    if BOX_3D_HEADS.issubset(peaks):
        objects["depth"] = peaks["dep"][:, 0]
        objects["alpha"] = decode_observation_angles(peaks["rot"])
        objects["centre"] = objects.box_centres + peaks.get("amodel_offset", 0)
    return objects


def _decode_poses(objects: Objects, peaks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns `joints` and `pose_score`. Each joint snaps to its heatmap's nearest peak, if that is in the box."""
    joints = objects["point"][:, None] + peaks["hps"].reshape(-1, JOINT_COUNT, 2)
    joint_scores = objects["score"][:, None]
    if "joint_score" in peaks:
        distances = np.linalg.norm(joints[:, :, None] - peaks["joint_position"], axis=-1)  # (N, 17, K)
        nearest = np.where(peaks["joint_score"] > _MIN_JOINT_SCORE, distances, np.inf).argmin(-1)
        peak_positions = peaks["joint_position"][np.arange(JOINT_COUNT), nearest]
        peak_scores = peaks["joint_score"][np.arange(JOINT_COUNT), nearest]
        boxes = objects["box"][:, None]
        is_in_box = ((peak_positions >= boxes[..., :2]) & (peak_positions <= boxes[..., 2:])).all(-1)
        snaps = (peak_scores > _MIN_JOINT_SCORE) & is_in_box
        joints = np.where(snaps[..., None], peak_positions, joints)
        joint_scores = np.where(snaps, peak_scores, joint_scores)
    with_visibility = np.pad(joints, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    return {"joints": with_visibility, "pose_score": objects["score"] * joint_scores.mean(1)}


def to_frame_coordinates(
    objects: Objects, to_grid: np.ndarray, calib: np.ndarray | None, align_velocity: bool = False
) -> Objects:
    """Maps objects from the output grid back to the frame, and gives those with a depth a `location` and a `yaw`.

    Args:
      objects: in the coordinates of the output grid.
      to_grid: the transform (2, 3) from the frame to the grid.
      calib: the frame's camera matrix (3, 4).
      align_velocity: whether each velocity is turned to point along the object's heading, as in CenterFusion.
    """
    objects = objects.transform(cv2.invertAffineTransform(to_grid))
    if "depth" not in objects or calib is None:
        return objects
    locations = unproject(objects["centre"], objects["depth"], calib) - bottom_to_centre(objects["size"])
    yaws = wrap_angles(objects["alpha"] + ray_angles(objects["centre"][:, 0], calib))
    if align_velocity and "velocity" in objects:
        vx, vy, vz = objects["velocity"].T
        speeds = np.hypot(vx, vz)
        objects["velocity"] = np.stack([speeds * np.cos(yaws), vy, -speeds * np.sin(yaws)], -1)
    return objects.with_columns(point=objects["centre"], location=locations, yaw=yaws)


def targets_to_objects(example: Mapping[str, np.ndarray]) -> Objects:
    """Decodes a training example's targets as if a network had predicted them."""
    is_object = example["mask"] > 0
    peaks = {
        name: values[is_object]
        for name, values in example.items()
        if f"{name}_mask" in example and len(values) == len(is_object)
    }
    if "rotbin" in example:
        in_bin, residuals = example["rotbin"][is_object], example["rotres"][is_object]
        peaks["rot"] = np.stack([1 - in_bin, in_bin, np.sin(residuals), np.cos(residuals)], -1).reshape(-1, 8)
    rows, columns = np.divmod(example["ind"][is_object], example["hm"].shape[1])
    peaks["point"] = np.stack([columns, rows], -1)
    peaks["score"] = np.ones(len(rows))
    peaks["label"] = example["cat"][is_object]
    objects = peaks_to_objects(peaks)
    if "joints" in objects:
        objects["joints"][..., 2] = example["hps_mask"][is_object, ::2]
    return objects
