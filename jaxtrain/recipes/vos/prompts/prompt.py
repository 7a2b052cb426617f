"""A prompt for one object on one frame, and the checks that all prompts pass before any model is run."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.clip import Clip
from jaxtrain.data.masks import VOID
from jaxtrain.data.playback import explain_pixel_aspect
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.family import MAX_OBJECTS
from jaxtrain.recipes.vos.points import Box, Point, checked_points


@dataclass(frozen=True)
class Prompt:
    origin: str  # The flag or the place in a file, for messages.
    time: int
    id: int
    mask: Callable[[], np.ndarray] | None = None  # Gives a boolean (H, W) when its frame comes, to save memory.
    box: Box | None = None
    points: tuple[Point, ...] = ()
    negative_points: tuple[Point, ...] = ()
    absent: bool = False
    void: Callable[[], np.ndarray] | None = None  # The pixels that the mask's file marks as void.
    files: tuple[Path, ...] = ()  # Those that a prompt file refers to.

    @property
    def has_points(self) -> bool:
        return bool(self.box or self.points or self.negative_points)

    @property
    def shows_object(self) -> bool:
        """Whether it says where the object is. Otherwise it can only correct a prediction."""
        return bool(self.mask or self.box or self.points)


def free_ids(taken: Collection[int | None]) -> Iterator[int]:
    """Yields the ids for objects that the user gave none."""
    return (label for label in count(1) if label not in taken)


def frame_time(origin: str, frame: object, clip: Clip) -> int:
    """Finds a frame by its name or, if the clip's frames are not named by numbers, by its position from 0."""
    name = str(frame)
    time = clip.time_of(name)
    if time is None and name.isdecimal() and len(name) < 20 and not clip.name(0).isdecimal():
        time = int(name) if int(name) < clip.length else None
    if time is None:
        span = f"from {clip.name(0)} to {clip.name(clip.length - 1)}"
        raise UsageError(f"{origin} names the frame {name!r}, but the frames of {clip.path} go {span}.")
    return time


def labelled_frame_time(origin: str, image_name: str, size: tuple[Any, Any], clip: Clip, is_only_frame: bool) -> int:
    """Finds the frame that a labelling tool called `image_name`, and checks the height and width that it saw."""
    if None not in size and tuple(map(int, size)) != clip.size:
        raise UsageError(
            f"{origin} was labelled on an image of {size[1]}x{size[0]} pixels, but the frames have "
            f"{clip.size[1]}x{clip.size[0]}.{explain_pixel_aspect(clip.size, clip.pixel_aspect)} "
            "Label a frame at its own size."
        )
    if (time := clip.time_of(image_name)) is not None:
        return time
    if numbered := re.fullmatch(r"frame[_-]?(\d+)", image_name, re.IGNORECASE):  # CVAT counts a video's frames from 0.
        if int(numbered[1]) >= clip.length:
            raise UsageError(f"{origin} is for the image {image_name!r}, but {clip.path} has {clip.length} frames.")
        return int(numbered[1])
    if is_only_frame and not re.search(r"\d", image_name):
        return 0
    raise UsageError(f"{origin} is for the image {image_name!r}. Name it after its frame; the first is {clip.name(0)}.")


def merge_prompts(prompts: Iterable[Prompt], clip: Clip) -> list[Prompt]:
    """Joins the prompts for one object on one frame, checks them, and sorts them by time."""

    def place(prompt: Prompt) -> tuple[int, int]:
        return prompt.time, prompt.id

    merged = [_merged(list(group)) for _, group in groupby(sorted(prompts, key=place), place)]
    known = {prompt.id for prompt in merged if prompt.shows_object}
    for prompt in merged:
        try:
            _check(prompt, clip, is_shown=prompt.id in known)
        except UsageError as error:
            raise UsageError(f"{prompt.origin}: {error}") from None
    if len(known) > MAX_OBJECTS:
        raise UsageError(f"The prompts name {len(known)} objects; the limit is {MAX_OBJECTS}.")
    return merged


def _merged(prompts: Sequence[Prompt]) -> Prompt:
    first, origin = prompts[0], " and ".join(dict.fromkeys(prompt.origin for prompt in prompts))
    masks = [prompt.mask for prompt in prompts if prompt.mask]
    boxes = [prompt.box for prompt in prompts if prompt.box]
    if len(boxes) > 1:
        raise UsageError(f"{origin}: object {first.id} has two boxes on one frame. Give each object an id of its own.")
    return Prompt(
        origin,
        first.time,
        first.id,
        mask=(lambda: np.logical_or.reduce([read() for read in masks])) if masks else None,
        box=boxes[0] if boxes else None,
        points=tuple(point for prompt in prompts for point in prompt.points),
        negative_points=tuple(point for prompt in prompts for point in prompt.negative_points),
        absent=any(prompt.absent for prompt in prompts),
        void=next((prompt.void for prompt in prompts if prompt.void), None),
        files=tuple(file for prompt in prompts for file in prompt.files),
    )


def _check(prompt: Prompt, clip: Clip, is_shown: bool) -> None:
    if not 0 < prompt.id < VOID:
        raise UsageError(f"An object's id must be from 1 to {VOID - 1}, not {prompt.id}.")
    kinds = {"a mask": prompt.mask, "a box or clicks": prompt.has_points, "is said to be absent": prompt.absent}
    if len(given := [kind for kind, present in kinds.items() if present]) != 1:
        problem = f"has {' and '.join(given)} on one frame. Keep one" if given else "has no mask, box or click"
        raise UsageError(f"Object {prompt.id} {problem}.")
    if prompt.absent and not is_shown:
        raise UsageError(f"Object {prompt.id} is said to be absent, but no prompt shows it.")
    if prompt.has_points:
        checked_points(
            prompt.id, prompt.box, prompt.points, prompt.negative_points, clip.size, stands_alone=not is_shown
        )
    if prompt.mask and not prompt.mask().any():
        raise UsageError(f"The mask of object {prompt.id} is empty, or lies outside the frame.")


def track_arguments(prompts: Sequence[Prompt], size: tuple[int, int]) -> dict[str, Any]:
    """Turns one frame's prompts into the keyword arguments of `Tracker.track`."""
    mask = np.zeros(size, np.uint8) if any(prompt.mask for prompt in prompts) else None
    # The smaller of two overlapping objects goes on top, as a rider does on a horse.
    regions = [(prompt.id, np.flatnonzero(prompt.mask())) for prompt in prompts if prompt.mask]
    for label, pixels in sorted(regions, key=lambda region: -len(region[1])):
        mask.flat[pixels] = label  # type: ignore[union-attr]
    return {
        "mask": mask,
        "absent": [prompt.id for prompt in prompts if prompt.absent],
        "boxes": {prompt.id: prompt.box for prompt in prompts if prompt.box},
        "points": {prompt.id: prompt.points for prompt in prompts if prompt.points},
        "negative_points": {prompt.id: prompt.negative_points for prompt in prompts if prompt.negative_points},
    }


def by_time(prompts: Iterable[Prompt]) -> dict[int, list[Prompt]]:
    grouped: dict[int, list[Prompt]] = {}
    for prompt in prompts:
        grouped.setdefault(prompt.time, []).append(prompt)
    return grouped
