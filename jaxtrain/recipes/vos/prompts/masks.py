"""Prompts from mask images."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from jaxtrain.data.clip import Clip
from jaxtrain.data.images import list_frames
from jaxtrain.data.masks import VOID, MaskReader, object_ids
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.identities import first_appearances
from jaxtrain.recipes.vos.prompts.prompt import Prompt

log = logging.getLogger(__name__)
# A number that is a word of its own, follows "frame" or has a leading zero. The 32 in "int32" is none.
_FRAME_NUMBER = re.compile(r"(?:(?<![^\W_])|(?<=frame)|(?<!\d)(?=0\d))\d+(?![^\W_])", re.IGNORECASE)


def mask_prompts(path: Path, clip: Clip, reader: MaskReader) -> list[Prompt]:
    """Reads `--mask`: one mask, or a folder of masks that are named after their frames."""
    read = lru_cache(1)(partial(reader, size=clip.size))
    prompts: list[Prompt] = []
    files = sorted(masks_by_time(path, clip).items())
    first_appearances((time, file, read(file)) for time, file in files)
    for time, file in files:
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


def masks_by_time(path: Path, clip: Clip) -> dict[int, Path]:
    """Returns the frame of a lone mask, or of each mask in a folder."""
    if not path.is_dir():
        return {_lone_mask_time(path, clip): path}
    files: dict[int, Path] = {}
    for file in list_frames(path):
        if (time := _named_time(file, clip)) is None:
            raise UsageError(f"The mask {file} is not named after a frame. The first frame's is {clip.name(0)}.png.")
        if files.setdefault(time, file) != file:
            raise UsageError(f"The masks {file} and {files[time].name} are both for frame {clip.name(time)}.")
    if not files:
        raise UsageError(f"--mask={path} holds no mask.")
    return files


def _lone_mask_time(file: Path, clip: Clip) -> int:
    time = _named_time(file, clip)
    if time is None and re.search(r"\d", _own_name(file, clip)):
        log.warning("The digits in %s are no frame's number, so it is taken for the first frame's mask.", file)
    time = time or 0
    log.info("%s is the mask of frame %s, number %d of %d.", file, clip.name(time), time + 1, clip.length)
    return time


def _own_name(file: Path, clip: Clip) -> str:
    """Returns a mask's name without that of its video, whose digits are no frame's number."""
    video_name = clip.path.stem if clip.is_one_file else clip.path.name
    if file.stem == video_name or not video_name.isdecimal():
        return re.sub(rf"{re.escape(video_name)}(?!\d)", "", file.stem, count=1)
    return file.stem


def _named_time(file: Path, clip: Clip) -> int | None:
    """Returns the time of the frame that a mask is named after, or None if its name has no frame's number."""
    name = _own_name(file, clip)
    if name and (time := clip.time_of(file.stem)) is not None:
        return time
    numbers = _FRAME_NUMBER.findall(name)
    if not numbers:
        return None
    time = clip.time_of_number(int(numbers[0])) if len(numbers) == 1 else None
    if time is None:
        raise UsageError(
            f"The mask {file} is named after no frame of {clip.path}, whose frames go from {clip.name(0)} to "
            f"{clip.name(clip.length - 1)}. Name it like its frame."
        )
    return time
