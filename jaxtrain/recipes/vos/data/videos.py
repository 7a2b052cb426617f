"""Videos with masks, from files or generated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import File
from jaxtrain.data.scenes import Scene


class Listing(NamedTuple):
    """The files of one video. Frames are referred to by their position."""

    name: str
    frames: Sequence[File]
    masks: Mapping[int, File]
    given: Sequence[int] = ()  # The masks that a tracker gets, where the layout says which.
    submitted: Sequence[int] = ()  # The frames that the benchmark wants, if not all.
    strays: Sequence[File] = ()  # Masks that are named after no frame.


def by_name(name: str, frames: Sequence[File], masks: Sequence[File]) -> Listing:
    """Pairs frames and masks by their names."""
    positions = {frame.stem: position for position, frame in enumerate(frames)}
    paired = {positions[mask.stem]: mask for mask in masks if mask.stem in positions}
    return Listing(name, frames, paired, strays=[mask for mask in masks if mask.stem not in positions])


@dataclass(frozen=True)
class Video:
    name: str
    frame_names: Sequence[str]
    labelled: Sequence[int]  # The frames that have a mask, in ascending order.
    frame: Callable[[int], np.ndarray]  # RGB uint8 (H, W, 3).
    mask: Callable[[int], np.ndarray]  # uint8 (H, W).
    given: Sequence[int] = (0,)  # The labelled frames whose mask a tracker gets.
    submitted: Sequence[int] = ()

    @property
    def scored_times(self) -> list[int]:
        """As in DAVIS, neither a given frame nor the video's last one counts."""
        times = (time for time in self.labelled if time not in self.given)
        return [time for time in times if self.given and self.given[0] < time < len(self.frame_names) - 1]


class DataSet(NamedTuple):
    kind: str  # `davis`, `youtube`, `folders` or `generated`.
    videos: Sequence[Video]
    output_height: int = 0  # What masks are written and scored at; 0 is the frames' own.
    unusable: Mapping[str, str] = {}  # The videos left out, with the reasons.
    trained_on: bool = False  # Whether any of these videos is also in the training data.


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
