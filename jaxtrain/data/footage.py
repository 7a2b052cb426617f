"""Streaming input and output for `--mode=predict` on a video file or a folder of frames."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from jaxtrain.data.ahead import prefetch
from jaxtrain.data.images import PICTURE_SUFFIXES, list_frames, read_frame, require_one_size
from jaxtrain.data.video_files import DEFAULT_RATE, VideoFile, VideoWriter
from jaxtrain.errors import UsageError


class Footage(NamedTuple):
    """A stream of at least one frame, which can be read once."""

    frames: Iterator[np.ndarray]  # RGB uint8 (H, W, 3), all of one size.
    length: int | None = None  # The number of frames, if it is known in advance.
    rate: Fraction = DEFAULT_RATE  # Frames per second.
    stems: list[str] | None = None  # The frames' file names without their suffixes. A video file has none.

    def stem(self, time: int) -> str:
        """Returns the name for a frame's output files."""
        return self.stems[time] if self.stems else f"{time:05d}"

    def watched(self) -> Iterable[np.ndarray]:
        """Returns the frames, with prefetching and a progress bar."""
        return tqdm(prefetch(self.frames), total=self.length, unit="frame", disable=None)


def open_footage(source: Path) -> Footage:
    """Opens a video file, a folder of frames or a single image."""
    if source.is_dir():
        return _open_images(source, list_frames(source))
    if source.suffix.lower() in PICTURE_SUFFIXES:
        return _open_images(source, [source])
    return _open_video(source)


def _open_images(source: Path, files: list[Path]) -> Footage:
    if not files:
        raise UsageError(f"{source} has no frames. Give a video file, or the folder that holds one video's frames.")
    require_one_size(files)
    return Footage(map(read_frame, files), len(files), stems=[file.stem for file in files])


def _open_video(source: Path) -> Footage:
    video = VideoFile(source)
    frames = iter(video)
    first = next(frames, None)
    if first is None:
        raise UsageError(f"{source} has no frames.")

    def require_same_size(frame: np.ndarray) -> np.ndarray:
        if frame.shape != first.shape:
            raise UsageError(f"The frames of {source} change their size. Cut it there.")
        return frame

    return Footage(map(require_same_size, chain([first], frames)), video.length, video.rate)


def frame_writer_paths(footage: Footage, name: str) -> list[str]:
    """Returns the relative paths of the video and the frames that are written for an output of that name."""
    frame_files = [f"{name}/{stem}.png" for stem in footage.stems or ()]
    return [f"{name}.mp4", *frame_files]


@contextmanager
def open_frame_writer(footage: Footage, path: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends a frame to the video `path`.mp4.

    If the footage came from image files, the function also writes each frame as a PNG into the folder `path`.
    """
    stems = iter(footage.stems or ())
    with VideoWriter(path.with_name(f"{path.name}.mp4"), footage.rate, faithful=True) as writer:

        def save(frame: np.ndarray) -> None:
            writer.write(frame)
            if footage.stems:
                path.mkdir(exist_ok=True)
                Image.fromarray(frame).save(path / f"{next(stems)}.png", compress_level=1)

        yield save
