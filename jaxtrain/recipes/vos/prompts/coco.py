"""Prompts from a COCO file whose images are the frames: polygons and RLE are masks, and a `bbox` alone is a box."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from jaxtrain.data.clip import Clip
from jaxtrain.data.masks import VOID
from jaxtrain.errors import UsageError, import_extra
from jaxtrain.recipes.vos.prompts.prompt import Prompt, free_ids, labelled_frame_time
from jaxtrain.recipes.vos.sizes import Size


def coco_prompts(path: Path, content: Mapping[str, Any], clip: Clip, taken_ids: Collection[int]) -> list[Prompt]:
    annotations, images = content["annotations"], {image["id"]: image for image in content["images"]}
    times = {}
    for image in (images[image_id] for image_id in dict.fromkeys(entry["image_id"] for entry in annotations)):
        name, size = PureWindowsPath(image["file_name"]).stem, (image.get("height"), image.get("width"))
        times[image["id"]] = labelled_frame_time(str(path), name, size, clip, is_only_frame=len(images) == 1)

    prompts = []
    for number, (entry, label) in enumerate(
        zip(annotations, _object_ids(path, annotations, taken_ids), strict=True), 1
    ):
        origin, time = f"{path}, annotation {number}", times[entry["image_id"]]
        if entry.get("segmentation"):
            decode = partial(_decode, origin, entry["segmentation"], clip.size)
            decode()  # A malformed segmentation shows now.
            prompts.append(Prompt(origin, time, label, mask=decode))
        else:
            left, top, width, height = entry["bbox"]
            prompts.append(Prompt(origin, time, label, box=(left, top, left + width, top + height)))
    return prompts


def _object_ids(path: Path, annotations: list[Mapping[str, Any]], taken_ids: Collection[int]) -> list[int]:
    """Identifies objects by their track ids, as CVAT and jaxtrain write them, or else by their order or category."""
    tracks = [entry.get("track_id", (entry.get("attributes") or {}).get("track_id")) for entry in annotations]
    if all(isinstance(track, int) and 0 < track < VOID for track in tracks):
        return tracks
    names: list[Hashable]
    if any(track is not None for track in tracks) or len({entry["image_id"] for entry in annotations}) <= 1:
        names = [("untracked", index) if track is None else track for index, track in enumerate(tracks)]
    elif max(Counter((entry["image_id"], entry["category_id"]) for entry in annotations).values()) == 1:
        names = [entry["category_id"] for entry in annotations]
    else:
        raise UsageError(
            f"{path} has several objects of one category on several frames, so it is unclear which is which. "
            "Give each annotation a track_id."
        )
    ids = dict(zip(dict.fromkeys(names), free_ids(taken_ids), strict=False))
    return [ids[name] for name in names]


def _decode(origin: str, segmentation: Any, size: Size) -> np.ndarray:
    coco_mask = import_extra("pycocotools.mask", "detect", "Reading COCO's masks")
    if isinstance(segmentation, list):
        if any(
            len(polygon) < 6 or len(polygon) % 2 or np.abs(polygon).max() > 4 * max(size) for polygon in segmentation
        ):
            raise UsageError(f"{origin}: a polygon must be three or more pairs of x and y, in or near the frame.")
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(segmentation, *size))) > 0
    if tuple(segmentation["size"]) != size:
        raise UsageError(
            f"{origin} has an RLE of height and width {segmentation['size']}, but the frames have {list(size)}."
        )
    if isinstance(runs := segmentation["counts"], list):
        if sum(runs) != size[0] * size[1]:
            raise UsageError(f"{origin} has an RLE of {sum(runs)} pixels, but the frames have {size[0] * size[1]}.")
        segmentation = coco_mask.frPyObjects(segmentation, *size)
    return coco_mask.decode(segmentation) > 0
