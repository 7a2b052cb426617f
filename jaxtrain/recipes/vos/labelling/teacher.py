"""Labelling one video: the objects to follow, their masks, and how far the teacher is to be trusted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.data.clip import Clip
from jaxtrain.data.images import write_picture
from jaxtrain.data.masks import VOID, object_ids, write_mask
from jaxtrain.recipes.vos.both_ways import track_both_ways
from jaxtrain.recipes.vos.family import MAX_OBJECTS
from jaxtrain.recipes.vos.labelling.discovery import choose_objects, own_motion
from jaxtrain.recipes.vos.labelling.settings import LabelSettings
from jaxtrain.recipes.vos.prompts.prompt import Prompt, by_time, free_ids, track_arguments
from jaxtrain.recipes.vos.tracker import Tracker

_MOTION_GAP = 3  # In frames.


def label_video(
    tracker: Tracker, clip: Clip, prompts: Sequence[Prompt], settings: LabelSettings, folder: Path
) -> list[dict[str, Any]]:
    """Writes `frames/` and `masks/` into `folder`, and returns a row about each object. Without any, it writes none."""
    found = _find_objects(tracker, clip, prompts, settings)
    if not (prompts or found):
        return []
    times = sorted({*range(0, clip.length, settings.every), *(prompt.time for prompt in (*prompts, *found))})
    sampled = clip.sampled(times)
    all_prompts = sorted((replace(x, time=times.index(x.time)) for x in (*prompts, *found)), key=lambda x: x.time)
    prompted = by_time(all_prompts)
    doubt = _Doubt(settings.confidence)
    for time, frame, labels in track_both_ways(tracker, sampled, all_prompts, review=doubt.mark):
        for prompt in prompted.get(time, ()):
            if prompt.void:
                labels[prompt.void()] = VOID
        write_picture(folder / "frames" / f"{sampled.name(time)}.jpg", frame)
        write_mask(folder / "masks" / f"{sampled.name(time)}.png", labels)

    objects = list(_describe_objects(prompts, found, doubt, settings))
    if dropped := [row["id"] for row in objects if row["dropped"]]:
        for file in (folder / "masks").iterdir():
            labels = np.asarray(Image.open(file))
            write_mask(file, np.where(np.isin(labels, dropped), 0, labels))
    return objects


def _find_objects(tracker: Tracker, clip: Clip, prompts: Sequence[Prompt], settings: LabelSettings) -> list[Prompt]:
    """Returns masks of further objects, on the first frame that shows one of the user's, or else on frame 0."""
    user_ids = {prompt.id for prompt in prompts}
    count = min(settings.extra_objects if prompts else settings.objects, MAX_OBJECTS - len(user_ids))
    if not count:
        return []
    shown = [prompt for prompt in prompts if prompt.shows_object]
    time = shown[0].time if shown else 0
    frame = clip.frame(time)
    other_time = time + _MOTION_GAP if time + _MOTION_GAP < clip.length else max(0, time - _MOTION_GAP)
    tracker.reset()
    occupied = tracker.track(frame, **track_arguments(by_time(shown).get(time, ()), clip.size)) > 0
    motion = own_motion(frame, clip.frame(other_time))
    masks = choose_objects(tracker.propose_objects(frame), motion, occupied, count, settings.area)
    return [
        Prompt("A found object", time, label, mask=partial(np.copy, mask))
        for mask, label in zip(masks, free_ids(user_ids), strict=False)
    ]


class _Doubt:
    """Marks the pixels that the teacher is unsure of, and counts them for each object."""

    def __init__(self, confidence: float):
        self._confidence = confidence
        self.pixels = Counter[int]()
        self.doubtful_pixels = Counter[int]()

    def mark(self, tracker: Tracker, labels: np.ndarray) -> np.ndarray:
        """Takes the labels that the tracker has just predicted. A pixel that two objects claim is doubtful too."""
        probabilities = np.asarray(tracker.probabilities)[: 1 + len(tracker.ids)]
        is_disputed = (probabilities[1:] > max(self._confidence, 0.5)).sum(0) > 1
        is_doubtful = is_disputed | (probabilities.max(0) < self._confidence)
        for label in object_ids(labels):
            region = labels == label
            self.pixels[label] += int(region.sum())
            self.doubtful_pixels[label] += int(is_doubtful[region].sum())
        return np.where(is_doubtful, np.uint8(VOID), labels)

    def share(self, label: int) -> float:
        """An object that was never seen again is all doubt."""
        return self.doubtful_pixels[label] / self.pixels[label] if self.pixels[label] else 1.0


def _describe_objects(
    prompts: Sequence[Prompt], found: Sequence[Prompt], doubt: _Doubt, settings: LabelSettings
) -> Iterator[dict[str, Any]]:
    """A user's object is never dropped."""
    user_ids = {prompt.id for prompt in prompts}
    for label in sorted({*user_ids, *(prompt.id for prompt in found)}):
        is_doubtful = doubt.share(label) > settings.max_doubt
        yield {
            "id": label,
            "origin": "prompted" if label in user_ids else "found",
            "doubt": round(doubt.share(label), 3),
            "doubtful": is_doubtful,
            "dropped": is_doubtful and label not in user_ids,
        }
