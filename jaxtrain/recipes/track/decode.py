"""From the heads' outputs to objects: their peaks on the device, and the rest on the host."""

from collections.abc import Mapping

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrain.nn.fusion import computed_once
from jaxtrain.recipes.track.geometry import bearing, observation_angles, unprojected, wrapped
from jaxtrain.recipes.track.heads import JOINTS, Outputs, metres
from jaxtrain.recipes.track.objects import MIRRORED_JOINTS, Objects

_LEAST_JOINT_SCORE = 0.2
# The heads that a flip test averages, and how a mirror changes their channels.
_IN_A_MIRROR = dict.fromkeys(("hm", "wh", "dep", "dim"), lambda x: x) | {
    "amodel_offset": lambda x: x * np.array([-1, 1]),
    "hm_hp": lambda x: x[..., MIRRORED_JOINTS],
    "hps": lambda x: (x.reshape(-1, JOINTS, 2)[:, MIRRORED_JOINTS] * np.array([-1, 1])).reshape(x.shape),
}


def activated(outputs: Outputs) -> Outputs:
    """With probabilities and metres, one heat map of objects, and the radar's heads in place of the camera's."""

    def at(cells: Array) -> dict[str, Array]:
        values = outputs.at(cells)
        values |= {name: values.pop(f"{name}_sec") for name in ("dep", "rot") if f"{name}_sec" in values}
        return values | ({"dep": metres(values["dep"])} if "dep" in values else {})

    maps = jax.tree.map(jax.nn.sigmoid, outputs.maps)
    if "hm_old" in maps:
        maps["hm"] = jnp.maximum(maps.pop("hm_old"), maps.pop("hm_new"))
    return Outputs(maps, at)


def flip_averaged(outputs: Outputs) -> Outputs:
    """From a batch of a frame and its mirror image, a batch of one."""
    width = outputs.maps["hm"].shape[2]

    def merged(name: str, plain: Array, mirrored: Array) -> Array:
        return (plain + _IN_A_MIRROR[name](mirrored)) / 2 if name in _IN_A_MIRROR else plain

    def at(cells: Array) -> dict[str, Array]:
        both = outputs.at(jnp.concatenate([cells, cells + width - 1 - 2 * (cells % width)]))
        return {name: merged(name, x[:1], x[1:]) for name, x in both.items()}

    return Outputs({name: merged(name, x[:1], x[1:, :, ::-1]) for name, x in outputs.maps.items()}, at)


def peaks(outputs: Outputs, most: int) -> dict[str, Array]:
    """The best peaks' `score`, `label`, `point` and heads' values, (B, K, ...), and the joints', (B, 17, K, ...)."""
    batch, height, width, classes = outputs.maps["hm"].shape

    def of(name: str) -> Array:
        heat = computed_once(outputs.maps[name])  # Computed twice, it might not equal itself.
        return jnp.where(heat == nn.max_pool(heat, (3, 3), padding="SAME"), heat, 0)

    def points(cells: Array) -> Array:
        return jnp.stack([cells % width, cells // width], -1).astype(jnp.float32)

    scores, places = lax.top_k(of("hm").reshape(batch, -1), min(most, height * width))
    cells, labels = jnp.divmod(places, classes)
    found = outputs.at(cells) | {"score": scores, "label": labels, "point": points(cells)}
    if "hm_hp" in outputs.maps:
        scores, cells = lax.top_k(lax.collapse(of("hm_hp"), 1, 3).swapaxes(1, 2), min(most, height * width))
        offsets = outputs.at(cells.reshape(batch, -1)).get("hp_offset")
        places = points(cells) + (0.5 if offsets is None else offsets.reshape(*cells.shape, 2))
        found |= {"joint_score": scores, "joint_place": places}
    return found


def described(found: Mapping[str, np.ndarray]) -> Objects:
    """One frame's peaks as objects on the grid."""
    points, objects = found["point"], Objects({name: found[name] for name in ("score", "label", "point")})
    middles, radii = points + found.get("reg", 0.5), np.maximum(found.get("wh", 0), 0) / 2
    objects["box"] = (
        np.tile(points, 2) + found["ltrb"] if "ltrb" in found else np.hstack([middles - radii, middles + radii])
    )
    if "hps" in found:
        objects.update(_posed(objects, found))
    if "ltrb_amodal" in found:
        objects["box"] = np.tile(points, 2) + found["ltrb_amodal"]
    columns = {"tracking": "tracking", "size": "dim", "velocity": "velocity", "attributes": "nuscenes_att"}
    objects.update({name: found[head] for name, head in columns.items() if head in found})
    if found.keys() >= {"dep", "dim", "rot"}:
        centres = objects.middles + found.get("amodel_offset", 0)
        objects.update(depth=found["dep"][:, 0], alpha=observation_angles(found["rot"]), centre=centres)
    return objects


def _posed(objects: Objects, found: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each joint snaps to the nearest of its own peaks, if that is inside the box."""
    joints = objects["point"][:, None] + found["hps"].reshape(-1, JOINTS, 2)
    scores, boxes = objects["score"][:, None], objects["box"][:, None]
    if "joint_score" in found:
        distances = np.linalg.norm(joints[:, :, None] - found["joint_place"], axis=-1)
        nearest = np.arange(JOINTS), np.where(found["joint_score"] > _LEAST_JOINT_SCORE, distances, np.inf).argmin(-1)
        places, own = found["joint_place"][nearest], found["joint_score"][nearest]
        snaps = (own > _LEAST_JOINT_SCORE) & ((places >= boxes[..., :2]) & (places <= boxes[..., 2:])).all(-1)
        joints, scores = np.where(snaps[..., None], places, joints), np.where(snaps, own, scores)
    labelled = np.pad(joints, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    return {"joints": labelled, "pose_score": objects["score"] * scores.mean(1)}


def in_frame(objects: Objects, to_grid: np.ndarray, calib: np.ndarray | None, along_heading: bool = False) -> Objects:
    """In the frame's pixels, and in its camera's space if they have a depth. Velocities may follow the headings."""
    objects = objects.mapped(cv2.invertAffineTransform(to_grid))
    if "depth" not in objects or calib is None:
        return objects
    locations = unprojected(objects["centre"], objects["depth"], calib) + objects["size"][:, :1] * [0, 0.5, 0]
    yaws = wrapped(objects["alpha"] + bearing(objects["centre"][:, 0], calib))
    if along_heading and "velocity" in objects:
        vx, vy, vz = objects["velocity"].T
        objects["velocity"] = np.stack([np.hypot(vx, vz) * np.cos(yaws), vy, -np.hypot(vx, vz) * np.sin(yaws)], -1)
    return objects.having(point=objects["centre"], location=locations, yaw=yaws)


def of_targets(example: Mapping[str, np.ndarray]) -> Objects:
    """What a network that gave exactly one training example's targets would find."""
    real, width = example["mask"] > 0, example["hm"].shape[1]
    found = {name: x[real] for name, x in example.items() if f"{name}_mask" in example and len(x) == len(real)}
    if "rotbin" in example:
        inside, offsets = example["rotbin"][real], example["rotres"][real]
        found["rot"] = np.stack([1 - inside, inside, np.sin(offsets), np.cos(offsets)], -1).reshape(-1, 8)
    points = np.stack(np.divmod(example["ind"][real], width)[::-1], -1)
    objects = described(found | {"score": np.ones(len(points)), "label": example["cat"][real], "point": points})
    if "joints" in objects:
        objects["joints"][..., 2] = example["hps_mask"][real, ::2]
    return objects
