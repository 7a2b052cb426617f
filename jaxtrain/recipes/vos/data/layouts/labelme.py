"""Frames with the files that LabelMe saves beside them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from jaxtrain.data.clip import Clip
from jaxtrain.data.images import list_frames
from jaxtrain.data.labelme import read_labelme_files
from jaxtrain.data.masks import VOID
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.data.videos import DrawnMask, Listing
from jaxtrain.recipes.vos.prompts.files import malformed_as
from jaxtrain.recipes.vos.prompts.labelme import ignored_pixels, labelled_time, labelme_prompts
from jaxtrain.recipes.vos.prompts.prompt import Prompt, by_time, merge_prompts, track_arguments


def list_labelme_video(name: str, folder: Path) -> Listing | None:
    """Returns None unless the folder has frames and LabelMe's files. Shapes are objects by the rules for prompts."""
    files = read_labelme_files(folder)
    frames = list_frames(folder) if files else []
    if not frames:
        return None
    clip = Clip(folder, frames)
    with malformed_as(folder, "LabelMe's"):
        prompts = labelme_prompts(files, clip, taken_ids=())
        times = {labelled_time(file, content, clip, len(files) == 1): file for file, content in files.items()}
    if hint := next((prompt for prompt in prompts if not prompt.mask), None):
        raise UsageError(f"{hint.origin} is a box or a click, and training needs outlines. --mode=label makes masks.")
    prompted = by_time(merge_prompts(prompts, clip))
    masks = {
        time: DrawnMask(str(file), partial(_draw, file, files[file], prompted.get(time, ()), clip.size))
        for time, file in times.items()
    }
    return Listing(name, frames, masks)


def _draw(file: Path, content: dict, prompts: Sequence[Prompt], size: tuple[int, int]) -> np.ndarray:
    labels = track_arguments(prompts, size)["mask"] if prompts else np.zeros(size, np.uint8)
    labels[ignored_pixels(file, content, size)] = VOID
    return labels
