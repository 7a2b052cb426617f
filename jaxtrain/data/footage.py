"""A video file or a folder of frames, streamed: what `predict` reads, and what it writes in its place."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from jaxtrain.data.ahead import ahead
from jaxtrain.data.images import PICTURE_SUFFIXES, list_frames, read_frame, require_one_size
from jaxtrain.data.video_files import DEFAULT_RATE, VideoFile, VideoWriter
from jaxtrain.errors import UsageError


class Footage(NamedTuple):
    frames: Iterator[np.ndarray]  # RGB uint8 (H, W, 3), at least one and all of one size.
    length: int | None = None
    rate: Fraction = DEFAULT_RATE
    stems: list[str] | None = None  # Of its files, unless it is a video file.

    def stem(self, time: int) -> str:
        return self.stems[time] if self.stems else f"{time:05d}"

    def watched(self) -> Iterable[np.ndarray]:
        """The frames, read ahead and with a progress bar."""
        return tqdm(ahead(self.frames), total=self.length, unit="frame", disable=None)


def open_footage(source: Path) -> Footage:
    if source.is_dir() or source.suffix.lower() in PICTURE_SUFFIXES:
        if not (files := list_frames(source) if source.is_dir() else [source]):
            raise UsageError(f"{source} has no frames. Give a video file, or the folder that holds one video's frames.")
        require_one_size(files)
        return Footage(map(read_frame, files), len(files), stems=[file.stem for file in files])
    frames = iter(video := VideoFile(source))
    if (first := next(frames, None)) is None:
        raise UsageError(f"{source} has no frames.")

    def checked(frame: np.ndarray) -> np.ndarray:
        if frame.shape != first.shape:
            raise UsageError(f"The frames of {source} change their size. Cut it there.")
        return frame

    return Footage(map(checked, chain([first], frames)), video.length, video.rate)


def files_saved_like(footage: Footage, name: str) -> list[str]:
    """Returns the relative paths that `saved_like` writes for that name."""
    return [f"{name}.mp4", *(f"{name}/{stem}.png" for stem in footage.stems or ())]


@contextmanager
def saved_like(footage: Footage, path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives what writes each frame to `path`.mp4 and, if the footage was pictures, as a PNG into the folder `path`."""
    stems, video = iter(footage.stems or ()), path.with_name(f"{path.name}.mp4")

    def save(frame: np.ndarray) -> None:
        writer.write(frame)
        if footage.stems:
            path.mkdir(exist_ok=True)
            Image.fromarray(frame).save(path / f"{next(stems)}.png", compress_level=1)

    with VideoWriter(video, footage.rate, faithful=True) as writer:
        yield save
