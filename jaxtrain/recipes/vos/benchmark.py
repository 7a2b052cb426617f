"""Tracking a data set's video as the benchmarks prescribe: each object gets the mask where it first appears."""

from collections.abc import Iterator
from itertools import starmap
from time import perf_counter

import numpy as np

from jaxtrain.data.ahead import prefetch
from jaxtrain.data.masks import object_ids
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.data.videos import Video
from jaxtrain.recipes.vos.tracker import Tracker


def track_video(tracker: Tracker, video: Video, frame_seconds: list[float]) -> Iterator[np.ndarray]:
    """Yields the labels (H, W) of every frame, and appends the time of each predicted one to `frame_seconds`."""
    first_given = video.given[0]
    if not object_ids(video.mask(first_given)):
        raise UsageError(f"The mask of frame {video.frame_names[first_given]} of {video.name} shows no object.")
    tracker.reset(frame_count=len(video.frame_names))

    def track(time: int, frame: np.ndarray) -> np.ndarray:
        mask = video.mask(time) if time in video.given else None
        started = perf_counter()
        labels = tracker.track(frame, mask)
        if time > first_given:
            frame_seconds.append(perf_counter() - started)
        return labels

    frames = prefetch(map(video.frame, range(len(video.frame_names))))
    return prefetch(starmap(track, enumerate(frames)))
