"""The video that `predict --input` names: a video file or a folder of frames, which can be read in both directions."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxtrain.data.images import PICTURE_SUFFIXES, image_size, list_frames, read_frame
from jaxtrain.data.video_files import DEFAULT_RATE, VideoFile
from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.sizes import Size


class Clip(Protocol):
    """Frames are RGB uint8 (H, W, 3). A frame's time is its position, from 0."""

    path: Path
    size: Size
    rate: Fraction
    length: int

    def name(self, time: int) -> str: ...

    def file_name(self, time: int) -> str: ...

    def time_of(self, name: str) -> int | None:
        """Returns the time of the frame with this name, which may lack its leading zeros."""

    def frame(self, time: int) -> np.ndarray: ...

    def frames(self) -> Iterator[np.ndarray]: ...

    def frames_backward(self, last: int) -> Iterator[np.ndarray]:
        """Yields the frames from time `last` down to 0."""


class _VideoClip:
    """Its frames are named by their time."""

    def __init__(self, path: Path):
        self._video = VideoFile(path)
        self.path, self.rate, self.length = path, self._video.rate, self._video.length
        if (first := next(iter(self._video), None)) is None:
            raise UsageError(f"--input={path} has no frames.")
        self.size: Size = first.shape[0], first.shape[1]

    def name(self, time: int) -> str:
        return f"{time:05d}"

    def file_name(self, time: int) -> str:
        """Returns the name that the frame has when the video is saved as numbered images."""
        return f"{self.name(time)}.jpg"

    def time_of(self, name: str) -> int | None:
        return int(name) if name.isdecimal() and len(name) < 20 and int(name) < self.length else None

    def frame(self, time: int) -> np.ndarray:
        return self._video.frame(time)

    def frames(self) -> Iterator[np.ndarray]:
        return iter(self._video)

    def frames_backward(self, last: int) -> Iterator[np.ndarray]:
        return self._video.backward(last)


class _FolderClip:
    def __init__(self, folder: Path, leave_out: Path | None):
        self._files = [file for file in list_frames(folder) if not leave_out or file.resolve() != leave_out.resolve()]
        if not self._files:
            raise UsageError(f"--input={folder} is neither a video file nor a folder with JPEG or PNG frames.")
        self.path, self.rate = folder, DEFAULT_RATE
        self.length = len(self._files)
        self.size: Size = image_size(self._files[0])
        if odd := next((file for file in self._files if image_size(file) != self.size), None):
            raise UsageError(f"{odd} is not the size of the first frame, {self._files[0].name}.")

    def name(self, time: int) -> str:
        return self._files[time].stem

    def file_name(self, time: int) -> str:
        return self._files[time].name

    def time_of(self, name: str) -> int | None:
        return self._times.get(name, self._times.get(name.lstrip("0") or "0") if name.isdecimal() else None)

    @cached_property
    def _times(self) -> dict[str, int]:
        by_name = {file.stem: time for time, file in enumerate(self._files)}
        return {name.lstrip("0") or "0": time for name, time in by_name.items() if name.isdecimal()} | by_name

    def frame(self, time: int) -> np.ndarray:
        return read_frame(self._files[time])

    def frames(self) -> Iterator[np.ndarray]:
        return map(read_frame, self._files)

    def frames_backward(self, last: int) -> Iterator[np.ndarray]:
        return map(read_frame, self._files[last::-1])


class SampledClip:
    """The frames of another clip at the ascending `times`. They keep their names."""

    def __init__(self, clip: Clip, times: Sequence[int]):
        self._clip, self._times = clip, times
        self._positions = {time: position for position, time in enumerate(times)}
        self.path, self.size, self.rate, self.length = clip.path, clip.size, clip.rate, len(times)

    def name(self, time: int) -> str:
        return self._clip.name(self._times[time])

    def file_name(self, time: int) -> str:
        return self._clip.file_name(self._times[time])

    def time_of(self, name: str) -> int | None:
        time = self._clip.time_of(name)
        return None if time is None else self._positions.get(time)

    def frame(self, time: int) -> np.ndarray:
        return self._clip.frame(self._times[time])

    def frames(self) -> Iterator[np.ndarray]:
        return map(self._clip.frame, self._times)

    def frames_backward(self, last: int) -> Iterator[np.ndarray]:
        timed = zip(range(self._times[last], -1, -1), self._clip.frames_backward(self._times[last]), strict=True)
        return (frame for time, frame in timed if time in self._positions)


def open_clip(path: Path, mask: Path | None = None) -> Clip:
    """A `mask` file that lies among the frames is not one of them."""
    is_video_file = path.is_file() and path.suffix.lower() not in PICTURE_SUFFIXES
    return _VideoClip(path) if is_video_file else _FolderClip(path, mask)
