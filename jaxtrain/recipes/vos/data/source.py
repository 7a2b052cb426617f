"""The source of training clips."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from jaxtrain.recipes.vos.data.clips import Clip, ClipSettings, merge, sample_times, video_clip
from jaxtrain.recipes.vos.data.static_clips import static_clip
from jaxtrain.recipes.vos.data.videos import DataSet, Video


class ClipSource:
    """A `Source` of clips from videos or static images, some with the objects of other clips pasted over them.

    An epoch has `data.repeats` entries for each video, but only one for a static image or a YouTube-VOS video.
    """

    def __init__(self, sets: Sequence[DataSet], settings: ClipSettings, max_objects: int):
        self._datasets = sets
        self._settings = settings
        self._max_objects = max_objects
        self._entry_counts = [len(dataset.videos) * self._repeats(dataset) for dataset in sets]

    def __len__(self) -> int:
        return sum(self._entry_counts)

    def name(self, entry: int) -> str:
        dataset_index, local_entry = self._locate(entry)
        return _video_at(self._datasets[dataset_index], local_entry).name

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        """Returns `frames`, uint8 (T, crop, crop, 3), `labels`, uint8 (T, crop, crop), and `object_count`."""
        settings = self._settings
        dataset_index, local_entry = self._locate(entry)
        dataset = self._datasets[dataset_index]
        clip = self._sample_clip(dataset, local_entry, rng)
        for _ in range(settings.merge_clips):
            if clip.object_count == 0 or rng.random() < settings.merge:
                other_entry = local_entry
                if rng.random() >= settings.merge_same_video:
                    other_entry += int(rng.integers(1, max(2, self._entry_counts[dataset_index])))
                pasted = self._sample_clip(dataset, other_entry, rng)
                clip = merge(clip, pasted, rng, settings.min_object_pixels, self._max_objects)
        return {"frames": clip.frames, "labels": clip.labels, "object_count": np.int32(clip.object_count)}

    def _repeats(self, dataset: DataSet) -> int:
        return 1 if self._settings.is_static or dataset.kind == "youtube" else self._settings.repeats

    def _locate(self, entry: int) -> tuple[int, int]:
        """Returns the index of an entry's data set, and the entry's index within that."""
        dataset_index = int(np.searchsorted(np.cumsum(self._entry_counts), entry, side="right"))
        return dataset_index, entry - sum(self._entry_counts[:dataset_index])

    def _sample_clip(self, dataset: DataSet, local_entry: int, rng: np.random.Generator) -> Clip:
        settings = self._settings
        video = _video_at(dataset, local_entry)
        if len(video.labelled) == 1:
            time = video.labelled[0]
            length = settings.clip_length + settings.reference_frames - 1
            return static_clip(video.frame(time), video.mask(time), length, rng, settings, self._max_objects)
        video = replace(video, mask=cache(video.mask))  # Sampling looks at the same masks several times.
        max_gap = settings.youtube_max_gap if dataset.kind == "youtube" else settings.max_gap
        times = sample_times(video, rng, settings.clip_length, max_gap, extra_reference=settings.reference_frames > 1)
        return video_clip(video, times, rng, settings, self._max_objects)


def _video_at(dataset: DataSet, local_entry: int) -> Video:
    return dataset.videos[local_entry % len(dataset.videos)]
