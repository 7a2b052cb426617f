"""The pictures of training and of evaluation."""

from typing import Any

import cv2
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.track import decode
from jaxtrain.recipes.track.drawing import annotated, top_view, with_heat
from jaxtrain.recipes.track.geometry import central_crop, warped
from jaxtrain.recipes.track.heads import STRIDE
from jaxtrain.recipes.track.inference import Follower, camera_of
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Results
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.reports.drawing import grid
from jaxtrain.trees import Variables

_WIDTH, _VIDEOS, _FRAMES = 480, 4, 3


def _camera_after(crop: np.ndarray, calib: np.ndarray) -> np.ndarray:
    return np.vstack([crop, [0, 0, 1]]) @ calib


def _sure(config: ConfigDict, objects: Objects) -> Objects:
    return objects.only(objects["score"] >= config.test.shown_from)


def of_frame(config: ConfigDict, frame: Frame, image: np.ndarray, objects: Objects, size: Any = None) -> np.ndarray:
    """At the frame's own height and width, or at those given."""
    crop = np.eye(2, 3) if size is None else central_crop(image.shape, size, whole=True)
    calib, radar = (
        _camera_after(crop, camera_of(frame, image, config.data)),
        frame.radar if config.model.radar.enabled else None,
    )
    shown = objects if "id" in objects else _sure(config, objects)
    return annotated(
        image if size is None else warped(image, crop, size), shown.mapped(crop), config.data.classes, calib, radar
    )


def _cell_size(config: ConfigDict) -> tuple[int, int]:
    height, width = config.data.size
    return height * max(width, _WIDTH) // width, max(width, _WIDTH)


def sheets(config: ConfigDict, dataset: Dataset, results: Results) -> Pictures:
    """A few frames from each of the first videos, or the first images."""
    pairs = []
    for video, found in list(zip(dataset.videos, results, strict=True))[
        : _VIDEOS * (1 if dataset.has_videos else _FRAMES)
    ]:
        places = np.linspace(0, len(found) - 1, _FRAMES if dataset.has_videos else 1).astype(int)
        pairs += [(video.frames[place], found[place]) for place in places]
    pictures = {
        "objects": grid([of_frame(config, x, x.read(), found, _cell_size(config)) for x, found in pairs], _FRAMES)
    }
    if "location" in results[0][0]:
        views = [
            top_view(x.objects, _sure(config, found), x.radar if config.model.radar.enabled else None)
            for x, found in pairs
        ]
        pictures["from_above"] = grid(views, _FRAMES)
    return pictures


def of_example(
    config: ConfigDict, batch: Batch, follower: Follower | None = None, variables: Variables | None = None
) -> Pictures:
    """The batch's first example: its targets on the left and, with weights, the network's answers on the right."""
    example, size, blend = {name: x[0] for name, x in batch.items()}, _cell_size(config), config.test.blend
    image, zoom = cv2.resize(example["image"], size[::-1]), size[1] / config.data.size[1]
    sides: list[tuple[Objects, Any]] = [(decode.of_targets(example), example)]
    if follower and variables:
        found, maps = follower.look(variables, example)
        sides.append((_sure(config, found), jax.device_get(maps)))

    crop, calib, rows, solids = example["crop"].astype(float), example["calib"], [], []
    for objects, maps in sides:
        objects = objects.having(depth=objects["depth"] / example["scale"]) if "depth" in objects else objects
        solids.append(objects := decode.in_frame(objects, crop / STRIDE, calib))
        drawn = annotated(image, objects.mapped(zoom * crop), config.data.classes, _camera_after(zoom * crop, calib))
        rows.append([drawn, *(with_heat(image, maps[name], blend) for name in ("hm", "hm_hp") if name in maps)])
    pictures = {"example": grid([cell for row in zip(*rows, strict=False) for cell in row], len(rows))}
    if "pre_hm" in example or "pre_img" in example:
        previous = cv2.resize(example.get("pre_img", example["image"]), size[::-1])
        pictures["previous"] = with_heat(previous, example["pre_hm"], blend) if "pre_hm" in example else previous
    if "location" in solids[0]:
        pictures["from_above"] = top_view(solids[0], solids[-1].only(slice(None if solids[1:] else 0)))
    if "pc_dep" in example:
        radar = config.model.radar
        depths = np.stack([example["pc_dep"], radar.depth_unit * example["pc_hm"]])[..., :1] / radar.max_distance
        pictures["radar"] = grid([with_heat(image, (x > 0) * (1 - 0.7 * x), blend) for x in depths], 2)
    return pictures
