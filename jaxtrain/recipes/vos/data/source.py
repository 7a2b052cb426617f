"""The training source."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.recipes.vos.data.catalogue import is_static
from jaxtrain.recipes.vos.data.clips import Clip, merge, sample_times, video_clip
from jaxtrain.recipes.vos.data.static_clips import static_clip
from jaxtrain.recipes.vos.data.videos import DataSet


def reference_frames(data: ConfigDict) -> int:
    """How many frames of a training clip come with their labels."""
    return 2 if data.enable_prev_frame and not is_static(data) else 1


class ClipSource:
    """Clips of the data sets' videos or images, some with the objects of other clips pasted over them."""

    def __init__(self, sets: Sequence[DataSet], data: ConfigDict, max_objects: int):
        self._sets, self._data, self._max_objects = sets, data, max_objects
        once = [is_static(data) or found.kind == "youtube" for found in sets]
        self._sizes = [len(x.videos) * (1 if single else data.repeats) for x, single in zip(sets, once, strict=True)]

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
        data, (index, entry) = self._data, self._located(entry)
        videos = self._sets[index]
        clip = self._clip(videos, entry, rng)
        for _ in range(data.merge_clips):
            if clip.object_count == 0 or rng.random() < data.merge:
                further = 0 if rng.random() < data.merge_same_video else rng.integers(1, max(2, self._sizes[index]))
                above = self._clip(videos, entry + int(further), rng)
                clip = merge(clip, above, rng, data.min_object_pixels, self._max_objects)
        return {"frames": clip.frames, "labels": clip.labels, "object_count": np.int32(clip.object_count)}

    def _clip(self, found: DataSet, entry: int, rng: np.random.Generator) -> Clip:
        data, video = self._data, found.videos[entry % len(found.videos)]
        if len(video.labelled) == 1:
            time, length = video.labelled[0], data.clip_length + reference_frames(data) - 1
            return static_clip(video.frame(time), video.mask(time), length, rng, data, self._max_objects)
        video = replace(video, mask=cache(video.mask))
        max_gap = data.youtube.max_gap if found.kind == "youtube" else data.max_gap
        times = sample_times(video, rng, data.clip_length, max_gap, extra_reference=reference_frames(data) > 1)
        return video_clip(video, times, rng, data, self._max_objects)
