"""The training source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.recipes.vos.clips import merge, video_clip
from jaxtrain.recipes.vos.videos import Video


@dataclass(frozen=True)
class ClipSource:
    """Each video `data.repeats` times per epoch, as a clip that may have other clips' objects pasted over it."""

    videos: Sequence[Video]
    data: ConfigDict
    max_objects: int

    def __len__(self) -> int:
        return len(self.videos) * self.data.repeats

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        """`frames` uint8 (T, crop, crop, 3), `labels` uint8 (T, crop, crop) and `object_count`."""
        data = self.data
        clip = video_clip(self.videos[entry % len(self.videos)], rng, data, self.max_objects)
        for _ in range(data.merge_clips):
            if clip.object_count == 0 or rng.random() < data.merge:
                other = entry if rng.random() < data.merge_same_video else entry + int(rng.integers(1, max(2, len(self))))
                above = video_clip(self.videos[other % len(self.videos)], rng, data, self.max_objects)
                clip = merge(clip, above, rng, data.min_object_pixels, self.max_objects)
        return {"frames": clip.frames, "labels": clip.labels, "object_count": np.int32(clip.object_count)}
