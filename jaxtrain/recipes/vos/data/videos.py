"""Videos with masks, from files or generated. A frame is identified by its time, which is its index in the video."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from jaxtrain.data.images import File
from jaxtrain.data.masks import palette_image
from jaxtrain.data.scenes import Scene


class Listing(NamedTuple):
    """The files of one video."""

    name: str
    frames: Sequence[File]
    masks: Mapping[int, File]  # The keys are times.
    given: Sequence[int] = ()  # The times whose masks a tracker gets, if the layout prescribes them.
    submitted: Sequence[int] = ()  # The times whose predictions the benchmark wants. If empty, it wants all.
    unmatched_masks: Sequence[File] = ()  # These masks have no frame of the same name.


class Catalogue(NamedTuple):
    """The files of one split of one data set. Packed data sets store these field names."""

    kind: str  # The layout is `davis`, `youtube`, `vost`, `mose`, `lvos`, `sav` or `folders`.
    listings: list[Listing]
    one_object: bool = False  # Whether all objects of a mask are merged into one, as in DAVIS 2016.
    also_trained_on: bool = False  # Whether the data has no splits, so that this holds all of its videos.


@dataclass(frozen=True)
class DrawnMask:
    """A `File` for labels that are stored in another form than one image."""

    name: str
    draw: Callable[[], np.ndarray]

    @property
    def stem(self) -> str:
        return PurePath(self.name).stem

    def read_bytes(self) -> bytes:
        palette_image(self.draw()).save(encoded := BytesIO(), "png", compress_level=1)
        return encoded.getvalue()

    def __str__(self) -> str:
        return self.name


def pair_by_name(name: str, frames: Sequence[File], masks: Sequence[File]) -> Listing:
    """Returns the listing of a video, in which each mask belongs to the frame with the same stem."""
    time_by_stem = {frame.stem: time for time, frame in enumerate(frames)}
    matched = {time_by_stem[mask.stem]: mask for mask in masks if mask.stem in time_by_stem}
    unmatched = [mask for mask in masks if mask.stem not in time_by_stem]
    return Listing(name, frames, matched, unmatched_masks=unmatched)


@dataclass(frozen=True)
class Video:
    """A video whose frames and masks are read on demand."""

    name: str
    frame_names: Sequence[str]
    labelled: Sequence[int]  # The times that have a mask, in ascending order.
    frame: Callable[[int], np.ndarray]  # Returns the frame at a time, RGB uint8 (H, W, 3).
    mask: Callable[[int], np.ndarray]  # Returns the labels at a labelled time, uint8 (H, W).
    given: Sequence[int] = (0,)  # The times whose masks a tracker gets.
    submitted: Sequence[int] = ()  # The times whose predictions the benchmark wants. If empty, it wants all.

    @property
    def recording(self) -> str:
        """Videos that show the same frames are named `<recording>/<part>`."""
        return self.name.partition("/")[0]

    @property
    def scored_times(self) -> list[int]:
        """The labelled times after the first given one. As in DAVIS, given frames and the last frame do not count."""
        if not self.given:
            return []
        last_time = len(self.frame_names) - 1
        return [time for time in self.labelled if self.given[0] < time < last_time and time not in self.given]


class DataSet(NamedTuple):
    """One split of one data set."""

    kind: str  # That of its `Catalogue`, or `generated`.
    videos: Sequence[Video]
    output_height: int = 0  # The height at which masks are written and scored, or 0 for the frames' own.
    unusable: Mapping[str, str] = {}  # The reason for each video, by name, that was left out.
    trained_on: bool = False  # Whether any of these videos is also in the training data.


@dataclass(frozen=True)
class SceneSettings:
    """The keys of the config's `data.generated` section that describe a video."""

    size: tuple[int, int]
    frames: int
    objects: tuple[int, int]


class GeneratedVideos(Sequence[Video]):
    """Synthetic videos that are rendered on demand. Each depends on its split and index, and not on the run's seed."""

    def __init__(self, settings: SceneSettings, split: str, count: int):
        self._settings = settings
        self._split = split
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Video:  # type: ignore[override]
        index = range(self._count)[index]  # This resolves a negative index, and raises IndexError to end an iteration.
        scene = Scene([index, *self._split.encode()], self._settings.size, self._settings.objects)
        render = cache(scene.render)
        times = range(self._settings.frames)
        return Video(
            name=f"scene{index:03d}",
            frame_names=[f"{time:05d}" for time in times],
            labelled=times,
            frame=lambda time: render(time)[0],
            mask=lambda time: render(time)[1],
        )
