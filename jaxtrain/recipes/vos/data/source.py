"""The training source."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from jaxtrain.recipes.vos.data.clips import Clip, ClipSettings, merge, sample_times, video_clip
from jaxtrain.recipes.vos.data.static_clips import static_clip
from jaxtrain.recipes.vos.data.videos import DataSet


class ClipSource:
    """Clips of the data sets' videos or images, some with the objects of other clips pasted over them."""

    def __init__(self, sets: Sequence[DataSet], settings: ClipSettings, max_objects: int):
        self._sets, self._settings, self._max_objects = sets, settings, max_objects
        once = [settings.is_static or found.kind == "youtube" for found in sets]
        self._sizes = [
            len(x.videos) * (1 if single else settings.repeats) for x, single in zip(sets, once, strict=True)
        ]

    def __len__(self) -> int:
        return sum(self._sizes)

    def _located(self, entry: int) -> tuple[int, int]:
        """Which data set an entry belongs to, and its number there."""
        index = int(np.searchsorted(np.cumsum(self._sizes), entry, side="right"))
        return index, entry - sum(self._sizes[:index])

    def name(self, entry: int) -> str:
        index, entry = self._located(entry)
        videos = self._sets[index].videos
        return videos[entry % len(videos)].name

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        """`frames` uint8 (T, crop, crop, 3), `labels` uint8 (T, crop, crop) and `object_count`."""
        settings, (index, entry) = self._settings, self._located(entry)
        videos = self._sets[index]
        clip = self._clip(videos, entry, rng)
        for _ in range(settings.merge_clips):
            if clip.object_count == 0 or rng.random() < settings.merge:
                further = 0 if rng.random() < settings.merge_same_video else rng.integers(1, max(2, self._sizes[index]))
                above = self._clip(videos, entry + int(further), rng)
                clip = merge(clip, above, rng, settings.min_object_pixels, self._max_objects)
        return {"frames": clip.frames, "labels": clip.labels, "object_count": np.int32(clip.object_count)}

    def _clip(self, found: DataSet, entry: int, rng: np.random.Generator) -> Clip:
        settings, video = self._settings, found.videos[entry % len(found.videos)]
        if len(video.labelled) == 1:
            time, length = video.labelled[0], settings.clip_length + settings.reference_frames - 1
            return static_clip(video.frame(time), video.mask(time), length, rng, settings, self._max_objects)
        video = replace(video, mask=cache(video.mask))
        max_gap = settings.youtube_max_gap if found.kind == "youtube" else settings.max_gap
        times = sample_times(video, rng, settings.clip_length, max_gap, extra_reference=settings.reference_frames > 1)
        return video_clip(video, times, rng, settings, self._max_objects)
