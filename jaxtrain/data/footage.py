"""Streaming input and output for `--mode=predict` on a video file or a folder of frames."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from jaxtrain.data.ahead import prefetch
from jaxtrain.data.clip import open_clip
from jaxtrain.data.playback import Playback
from jaxtrain.data.video_writer import VideoWriter


class Footage(NamedTuple):
    """A stream of at least one frame, which can be read once."""

    frames: Iterator[np.ndarray]  # RGB uint8 (H, W, 3), all of one size.
    length: int | None = None  # The number of frames, if it is known in advance.
    playback: Playback = Playback()
    stems: list[str] | None = None  # The frames' file names without their suffixes. A video file has none.

    def stem(self, time: int) -> str:
        """Returns the name for a frame's output files."""
        return self.stems[time] if self.stems else f"{time:05d}"

    def watched(self) -> Iterable[np.ndarray]:
        """Returns the frames, with prefetching and a progress bar."""
        return tqdm(prefetch(self.frames), total=self.length, unit="frame", disable=None)


def open_footage(source: Path) -> Footage:
    """Opens a video file, a folder of frames or a single image."""
    clip = open_clip(source)
    stems = None if clip.is_one_file else [file.stem for file in clip.files]
    return Footage(clip.frames(), clip.length, clip.playback, stems)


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
    with VideoWriter(path.with_name(f"{path.name}.mp4"), footage.playback, faithful=True) as writer:

        def save(frame: np.ndarray) -> None:
            writer.write(frame)
            if footage.stems:
                path.mkdir(exist_ok=True)
                Image.fromarray(frame).save(path / f"{next(stems)}.png", compress_level=1)

        yield save
