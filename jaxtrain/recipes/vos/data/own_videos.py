"""Videos that a user's function hands over (`data.videos`)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function
from jaxtrain.data.masks import VOID
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.vos.data.layouts.names import require_plain_name
from jaxtrain.recipes.vos.data.videos import DataSet, Video
from jaxtrain.recipes.vos.identities import first_appearances


def make_video(name: str, frames: Any, masks: Any) -> Video:
    """Describes a video for `data.videos`. Its frames and masks are indexed only when they are needed.

    Args:
      name: a name that no other video has.
      frames: any sequence of RGB uint8 images (H, W, 3).
      masks: a sequence with each frame's labels (H, W), or a mapping from some frames' indices to theirs. 0 is the
        background, 1 to 254 are objects, and 255 is void.

    Example:
      >>> import numpy as np, jaxtrain
      >>> video = jaxtrain.make_video("cows", np.zeros((5, 48, 64, 3), np.uint8), {0: np.ones((48, 64), int)})
      >>> video.labelled, video.mask(0).dtype.name
      ([0], 'uint8')
    """
    require_plain_name(name, "data.videos")
    labelled = sorted(masks) if isinstance(masks, Mapping) else list(range(len(masks)))
    is_complete = isinstance(masks, Mapping) or len(masks) == len(frames)
    if not (labelled and is_complete and 0 <= labelled[0] <= labelled[-1] < len(frames)):
        raise UsageError(
            f"The video {name} has {len(frames)} frames and {len(masks)} masks. Give a mask for each frame, or a "
            "mapping from frames' indices, which count from 0."
        )

    def frame(time: int) -> np.ndarray:
        pixels = np.asarray(frames[time])
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
            raise UsageError(f"Frame {time} of {name} must be RGB uint8 (H, W, 3), not {pixels.dtype} {pixels.shape}.")
        return pixels

    frame_size = cache(lambda: frame(0).shape[:2])

    def mask(time: int) -> np.ndarray:
        labels, size = np.asarray(masks[time]), frame_size()
        if labels.shape != size or labels.dtype.kind not in "biu" or labels.min() < 0 or labels.max() > VOID:
            raise UsageError(
                f"Mask {time} of {name} must be {size} ids from 0 to {VOID}, not {labels.dtype} {labels.shape}."
            )
        return labels.astype(np.uint8)

    return Video(name, [f"{time:05d}" for time in range(len(frames))], labelled, frame, mask, given=())


def _videos(data: ConfigDict, split: str) -> Sequence[Video]:
    return load_function("data.videos", data.videos)(data, split)


def own_training_set(data: ConfigDict) -> DataSet:
    if not len(videos := _videos(data, data.train_split)):
        raise UsageError(f"data.videos={data.videos} gives no video for the split {data.train_split!r}.")
    videos[0].mask(videos[0].labelled[0])  # A wrong format shows before anything compiles.
    return DataSet("folders", videos)


def own_held_out_set(data: ConfigDict) -> DataSet:
    """Each object is given to the tracker in the frame where it first appears."""
    videos = []
    for video in _videos(data, data.split):
        first_times = first_appearances(
            (time, f"mask {time} of {video.name}", video.mask(time)) for time in video.labelled
        )
        videos.append(replace(video, given=sorted(set(first_times.values()))))
    if not videos:
        raise NothingToScore(f"data.videos={data.videos} gives no video for the split {data.split!r}.")
    names = {video.name for video in videos}
    if len(names) < len(videos):
        raise UsageError(f"data.videos={data.videos} gives several videos the same name.")
    return DataSet("folders", videos, trained_on=any(x.name in names for x in _videos(data, data.train_split)))
