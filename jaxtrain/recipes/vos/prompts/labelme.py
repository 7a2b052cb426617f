"""Prompts from LabelMe's files. Polygons, circles and masks are masks, rectangles are boxes, and points are clicks."""

import base64
import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from jaxtrain.data.clip import Clip
from jaxtrain.data.images import read_frame
from jaxtrain.data.labelme import BACKGROUND, IGNORED
from jaxtrain.data.packed import PackedFile
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.vos.prompts.prompt import Prompt, free_ids, labelled_frame_time
from jaxtrain.recipes.vos.sizes import Size

log = logging.getLogger(__name__)
_SHAPES = ("polygon", "rectangle", "circle", "mask", "point")


class _Name(NamedTuple):
    """What identifies an object across the files."""

    label: str
    group: int | None
    instance: int = 0  # Outlines with one label and no group are separate objects, as in LabelMe's own exports.


def labelme_prompts(files: Mapping[Path, Any], clip: Clip, taken_ids: Collection[int]) -> list[Prompt]:
    named: list[tuple[_Name, Prompt]] = []
    for file, content in files.items():
        time = labelled_time(file, content, clip, is_only_frame=len(files) == 1)
        outlines = Counter[str]()
        for number, shape in enumerate(content["shapes"], 1):
            if shape["label"] in (BACKGROUND, IGNORED):
                continue
            prompt = _shape_prompt(f"{file}, shape {number}", time, shape, clip.size)
            name = _Name(str(shape["label"]), shape.get("group_id"))
            if name.group is None and (prompt.mask or prompt.box):
                name = name._replace(instance=outlines[name.label])
                outlines[name.label] += 1
            named.append((name, prompt))
    _require_known_identities(named)
    ids = _ids([name for name, _ in named], taken_ids)
    log.info("Objects: %s.", ", ".join(f"{label} is {name.label!r}" for name, label in ids.items()))
    return [replace(prompt, id=ids[name]) for name, prompt in named]


def labelled_time(file: Path, content: Mapping[str, Any], clip: Clip, is_only_frame: bool) -> int:
    size = content.get("imageHeight"), content.get("imageWidth")
    image_name = PureWindowsPath(content.get("imagePath") or file.name).stem
    return labelled_frame_time(str(file), image_name, size, clip, is_only_frame)


def ignored_pixels(file: Path, content: Mapping[str, Any], size: Size) -> np.ndarray:
    """Returns, as a boolean (H, W), the outlines that are labelled as to be ignored."""
    outlines = (_shape_prompt(str(file), 0, x, size).mask for x in content["shapes"] if x["label"] == IGNORED)
    return np.logical_or.reduce([np.zeros(size, bool), *(draw() for draw in outlines if draw)])


def _require_known_identities(named: list[tuple[_Name, Prompt]]) -> None:
    for label in {name.label for name, _ in named if name.instance}:
        prompts = [prompt for name, prompt in named if name.label == label and name.group is None]
        if len({prompt.time for prompt in prompts}) > 1 or any(
            prompt.points or prompt.negative_points for prompt in prompts
        ):
            raise UsageError(
                f"{prompts[-1].origin}: several objects are labelled {label!r}, so it is unclear which one this is. "
                "Give each object a group id or a label of its own."
            )


def _ids(names: list[_Name], taken_ids: Collection[int]) -> dict[_Name, int]:
    """A label that is a number, and names one object, is that object's id. The others are numbered as they come."""
    distinct = list(dict.fromkeys(names))
    labels = Counter(name.label for name in distinct)
    ids = {name: int(name.label) for name in distinct if name.label.isdecimal() and labels[name.label] == 1}
    new_ids = free_ids({*taken_ids, *ids.values()})
    return {name: ids.get(name) or next(new_ids) for name in distinct}


def _shape_prompt(origin: str, time: int, shape: Mapping[str, Any], size: Size) -> Prompt:
    kind, prompt = shape.get("shape_type") or "polygon", Prompt(origin, time, id=0)
    require_choice(f"shape in {origin}:", kind, _SHAPES)
    points = np.array(shape["points"], float).reshape(len(shape["points"]), 2)
    if not np.isfinite(points).all():
        raise UsageError(f"{origin} has a point that is not two numbers.")
    if kind == "rectangle":
        return replace(prompt, box=(*points.min(0).tolist(), *points.max(0).tolist()))
    if kind == "point":
        clicks = tuple(map(tuple, points.tolist()))
        is_negative = (shape.get("flags") or {}).get("negative")
        return replace(prompt, negative_points=clicks) if is_negative else replace(prompt, points=clicks)
    draw = partial(_draw, origin, kind, points, shape.get("mask"), size)
    draw()  # A malformed shape shows now.
    return replace(prompt, mask=draw)


def _draw(origin: str, kind: str, points: np.ndarray, encoded_mask: str | None, size: Size) -> np.ndarray:
    canvas = Image.new("1", size[::-1])
    if kind == "mask":
        pixels = read_frame(PackedFile(origin, lambda: base64.b64decode(encoded_mask or "")), "L")
        canvas.paste(Image.fromarray(pixels > 0), tuple(points[0].astype(int).tolist()))
    elif kind == "circle":
        ImageDraw.Draw(canvas).circle(points[0].tolist(), math.dist(*points), fill=1)
    else:
        ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), fill=1, outline=1)
    return np.asarray(canvas)
