"""Prompts from `--prompts`: jaxtrain's own JSON, LabelMe's files or a COCO file."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.clip import Clip
from jaxtrain.data.images import list_files
from jaxtrain.data.masks import VOID, MaskReader, object_ids
from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.recipes.vos.prompts.coco import coco_prompts
from jaxtrain.recipes.vos.prompts.labelme import labelme_prompts
from jaxtrain.recipes.vos.prompts.prompt import Prompt, frame_time, free_ids

_KEYS = ("frame", "id", "box", "points", "negative_points", "mask", "absent")


def file_prompts(path: Path, clip: Clip, reader: MaskReader, taken_ids: Collection[int]) -> list[Prompt]:
    """Tells the format by the content. A folder holds LabelMe's files, one for each labelled frame.

    Objects that the file gives no id get one outside `taken_ids`.
    """
    if path.is_dir():
        with malformed_as(path, "LabelMe's"):
            prompts = labelme_prompts({file: read_json(file) for file in list_files(path, (".json",))}, clip, taken_ids)
    elif isinstance(content := read_json(path), dict) and "shapes" in content:
        with malformed_as(path, "LabelMe's"):
            prompts = labelme_prompts({path: content}, clip, taken_ids)
    elif isinstance(content, dict) and "annotations" in content:
        with malformed_as(path, "COCO's"):
            prompts = coco_prompts(path, content, clip, taken_ids)
    else:
        entries = content if isinstance(content, list) else [content]
        prompts = [
            _own_prompt(f"{path}, prompt {number}", entry, path.parent, clip, reader)
            for number, entry in enumerate(entries, 1)
        ]
        prompts = _with_ids(prompts, taken_ids)
    if not prompts:
        raise UsageError(f"--prompts={path} holds no prompt.")
    return prompts


@contextmanager
def malformed_as(path: Path, whose: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is not in {whose} format ({error!r}).") from error


def _own_prompt(origin: str, entry: Any, folder: Path, clip: Clip, reader: MaskReader) -> Prompt:
    """An entry without an id gets -1."""
    if not isinstance(entry, dict):
        raise UsageError(f'{origin} must be an object in braces, such as {{"id": 1, "points": [[200, 150]]}}.')
    for key in entry:
        require_choice(f"key in {origin}:", key, _KEYS)
    for key, kind in (
        ("id", int),
        ("points", list),
        ("negative_points", list),
        ("box", list),
        ("mask", str),
        ("absent", bool),
    ):
        if key in entry and type(entry[key]) is not kind:
            names = {int: "a whole number", list: "a list", str: "a file's name", bool: "true or false"}
            raise UsageError(f"{origin}: {key} must be {names[kind]}, not {entry[key]!r:.80}.")
    mask_file = folder / entry["mask"].replace("\\", "/") if "mask" in entry else None
    if mask_file and mask_file.resolve().parent == clip.path.resolve():
        raise UsageError(f"{origin}: the mask {mask_file} lies among the frames. Move it out of their folder.")
    return Prompt(
        origin,
        frame_time(origin, entry["frame"], clip) if "frame" in entry else 0,
        entry.get("id", -1),
        mask=partial(_one_object, mask_file, clip, reader) if mask_file else None,
        box=entry.get("box"),
        points=tuple(entry.get("points", ())),
        negative_points=tuple(entry.get("negative_points", ())),
        absent=entry.get("absent", False),
        files=(mask_file,) if mask_file else (),
    )


def _with_ids(prompts: list[Prompt], taken_ids: Collection[int]) -> list[Prompt]:
    """If no entry has an id, each is an object of its own."""
    nameless = [prompt for prompt in prompts if prompt.id == -1]
    if len(nameless) == len(prompts):
        return [replace(prompt, id=label) for label, prompt in zip(free_ids(taken_ids), prompts, strict=False)]
    if nameless:
        raise UsageError(f"{nameless[0].origin} has no id, but other prompts have. Give it one.")
    return prompts


def _one_object(file: Path, clip: Clip, reader: MaskReader) -> np.ndarray:
    labels = MaskReader(reader.white, reader.threshold, pixel_aspect=reader.pixel_aspect)(file, clip.size)
    if len(ids := object_ids(labels)) > 1:
        raise UsageError(f"The mask {file} shows {len(ids)} objects, and a prompt is for one. Pass it as --mask.")
    return (labels > 0) & (labels != VOID)
