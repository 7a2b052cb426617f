"""One video, whether it is a video file, an image of several pages or a folder of frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxtrain.data.image_stacks import ImageStack, is_stack, with_shared_range
from jaxtrain.data.images import (
    PICTURE_SUFFIXES,
    DecodedFrame,
    File,
    image_size,
    list_frames,
    read_frame,
    require_one_size,
)
from jaxtrain.data.numbering import last_number
from jaxtrain.data.playback import Playback
from jaxtrain.data.video_files import VideoFile
from jaxtrain.errors import UsageError

_CHUNK_PIXELS = 2**26  # About 200 MB of decoded frames.


@dataclass(frozen=True)
class FrameOfVideo(DecodedFrame):
    """A frame as a `File`, named by its index."""

    video: VideoFile | ImageStack
    index: int

    @property
    def stem(self) -> str:
        return f"{self.index:05d}"

    def pixels(self) -> np.ndarray:
        return self.video.frame(self.index)

    def size(self) -> tuple[int, ...]:
        return self.video.size

    def __str__(self) -> str:
        return f"{self.video.path}/{self.stem}.png"


class Clip:
    """At least one frame, all RGB uint8 (H, W, 3) of one size. A frame's time is its position, from 0."""

    def __init__(self, path: Path, files: Sequence[File], video: VideoFile | ImageStack | None = None):
        self.path, self.files, self.length = path, files, len(files)
        self.size = image_size(files[0])
        self.is_one_file = video is not None
        self._video = video

    @property
    def playback(self) -> Playback:
        return self._video.playback if self._video else Playback()

    @property
    def pixel_aspect(self) -> Fraction:
        return pixel_aspect_of(self.files)

    def name(self, time: int) -> str:
        return self.files[time].stem

    def file_name(self, time: int) -> str:
        """Returns the name of a frame's file, or the one that it has when a video is saved as numbered images."""
        return f"{self.name(time)}.jpg" if self._video else Path(str(self.files[time])).name

    def time_of(self, name: str) -> int | None:
        """Returns the time of the frame with this name, which may lack its leading zeros."""
        return self._times.get(name, self._times.get(name.lstrip("0") or "0") if name.isdecimal() else None)

    def time_of_number(self, number: int) -> int | None:
        """Returns the time of the frame whose name ends in this number. Frames without distinct ones count from 0."""
        return self._times_by_number.get(number)

    @cached_property
    def _times(self) -> dict[str, int]:
        by_name = {file.stem: time for time, file in enumerate(self.files)}
        return {name.lstrip("0") or "0": time for name, time in by_name.items() if name.isdecimal()} | by_name

    @cached_property
    def _times_by_number(self) -> dict[int | None, int]:
        times = {last_number(file.stem): time for time, file in enumerate(self.files)}
        return times if len(times) == self.length and None not in times else dict(enumerate(range(self.length)))

    def frame(self, time: int) -> np.ndarray:
        return read_frame(self.files[time])

    def frames(self) -> Iterator[np.ndarray]:
        if isinstance(self._video, VideoFile) and self.length == self._video.length:
            return iter(self._video)
        return map(read_frame, self.files)

    def frames_backward(self, last: int) -> Iterator[np.ndarray]:
        """Yields the frames from time `last` down to 0. A file is decoded forwards, in chunks of bounded size."""
        chunk_length = max(1, _CHUNK_PIXELS // (self.size[0] * self.size[1])) if self._video else 1
        for end in range(last + 1, 0, -chunk_length):
            yield from reversed([self.frame(time) for time in range(max(0, end - chunk_length), end)])

    def sampled(self, times: Sequence[int]) -> "Clip":
        """Returns a clip of the frames at the ascending `times`. They keep their names."""
        return Clip(self.path, [self.files[time] for time in times], self._video)


def pixel_aspect_of(frames: Sequence[File]) -> Fraction:
    video = frames[0].video if frames and isinstance(frames[0], FrameOfVideo) else None
    return video.pixel_aspect if isinstance(video, VideoFile) else Fraction(1)


def is_video_file(path: Path) -> bool:
    """Returns whether a path that the user named is to be read as a video, and not as an image or a folder."""
    return not path.is_dir() and (path.suffix.lower() not in PICTURE_SUFFIXES or is_stack(path))


def open_clip(path: Path, leave_out: Path | None = None) -> Clip:
    """Opens a video or a single image. `leave_out` is a file that may lie among the frames without being one."""
    if is_video_file(path):
        video = ImageStack(path) if is_stack(path) else VideoFile(path)
        return Clip(path, [FrameOfVideo(video, index) for index in range(video.length)], video)
    files = list_frames(path, leave_out) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path} has no frames. Give a video file, or the folder that holds one video's frames.")
    require_one_size(files)
    return Clip(path, with_shared_range(files))
