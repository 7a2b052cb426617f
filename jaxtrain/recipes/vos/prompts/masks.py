"""Prompts from mask images."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from jaxtrain.data.images import list_frames
from jaxtrain.data.masks import VOID, MaskReader, object_ids
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.clip import Clip
from jaxtrain.recipes.vos.prompts.prompt import Prompt, frame_time

log = logging.getLogger(__name__)


def mask_prompts(path: Path, clip: Clip, reader: MaskReader) -> list[Prompt]:
    """Reads `--mask`: one mask, or a folder of masks that are named after their frames."""
    read = lru_cache(1)(partial(reader, size=clip.size))
    prompts: list[Prompt] = []
    for time, file in sorted(_files_by_time(path, clip).items()):
        labels = read(file)
        region = partial(_region, read, file)
        for label in object_ids(labels):
            prompts.append(Prompt(str(file), time, label, partial(region, label), void=partial(region, VOID)))
        if not prompts:
            raise UsageError(f"The mask {file} shows no object. Paint each object in a flat colour on black.")
        if (labels == VOID).any():
            log.warning("In %s, 255 is taken as void. To track it, pass --config.data.masks.white=object.", file)
    return prompts


def _region(read: Callable[[Path], np.ndarray], file: Path, label: int) -> np.ndarray:
    return read(file) == label


def _files_by_time(path: Path, clip: Clip) -> dict[int, Path]:
    if not path.is_dir():
        # A lone mask is the first frame's, unless it is named exactly like another.
        is_named_like_a_frame = len(path.stem) >= len(clip.name(0))
        if is_named_like_a_frame and path.stem.isdecimal() and clip.name(0).isdecimal() and int(path.stem):
            return {frame_time(f"--mask={path}", path.stem, clip): path}
        return {(clip.time_of(path.stem) or 0) if is_named_like_a_frame else 0: path}
    files: dict[int, Path] = {}
    for file in list_frames(path):
        if (time := clip.time_of(file.stem)) is None:
            raise UsageError(f"The mask {file} is not named after a frame. The first frame's is {clip.name(0)}.png.")
        if files.setdefault(time, file) != file:
            raise UsageError(f"The masks {file} and {files[time].name} are both for frame {clip.name(time)}.")
    if not files:
        raise UsageError(f"--mask={path} holds no mask.")
    return files
