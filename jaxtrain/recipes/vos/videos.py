"""Videos with masks, from folders or generated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.scenes import Scene

Reader = Callable[[Path], np.ndarray]


@dataclass(frozen=True)
class Video:
    name: str
    frame_names: Sequence[str]
    labelled: Sequence[int]  # The frames that have a mask, in ascending order.
    frame: Callable[[int], np.ndarray]  # RGB uint8 (H, W, 3).
    mask: Callable[[int], np.ndarray]  # uint8 (H, W).


def file_video(
    name: str, frames: Sequence[Path], masks: Mapping[int, Path], read_frame: Reader, read_mask: Reader
) -> Video:
    names = [path.stem for path in frames]
    return Video(name, names, sorted(masks), lambda i: read_frame(frames[i]), lambda i: read_mask(masks[i]))


class GeneratedVideos(Sequence[Video]):
    """Scenes made on demand. Those of different splits never coincide, and none depends on the run's seed."""

    def __init__(self, scenes: ConfigDict, split: str, count: int):
        self._scenes, self._split, self._count = scenes, split, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Video:  # type: ignore[override]
        index, scenes = range(self._count)[index], self._scenes
        scene = Scene([index, *self._split.encode()], tuple(scenes.size), tuple(scenes.objects))
        render, times = cache(scene.render), range(scenes.frames)
        names = [f"{time:05d}" for time in times]
        return Video(f"scene{index:03d}", names, times, lambda time: render(time)[0], lambda time: render(time)[1])
