"""The photographs and videos under a folder, with random access to their frames."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from jaxtrain.data.cache import GIB, ByteCache
from jaxtrain.data.images import (
    PHOTO_SIDE,
    PICTURE_SUFFIXES,
    File,
    image_size,
    list_files,
    list_folders,
    list_frames,
    read_frame,
    shrunk,
)
from jaxtrain.data.scenes import collage
from jaxtrain.data.splits import held_out_names, in_split
from jaxtrain.data.video_files import VIDEO_SUFFIXES, VideoFile
from jaxtrain.errors import UsageError, some

log = logging.getLogger(__name__)
Item = TypeVar("Item")
_cached = partial(ByteCache, max_bytes=GIB // 2, max_entries=128)


class Reel(NamedTuple):
    """A video or, with one frame, a photograph."""

    name: str
    length: int
    frame: Callable[[int], np.ndarray]  # RGB uint8 (H, W, 3).


@dataclass(frozen=True)
class _Held:
    """A frame of a video file, as a `File`."""

    video: Path
    stem: str
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return f"frame {self.stem} of {self.video}"


class FrameStore:
    """Lists a folder's frames, or decodes a video file into JPEGs in memory, since seeking in one is slow."""

    def __init__(self, data: ConfigDict, max_side: int):
        self._room, self._limit, self._max_side = data.cached_gb * 2**30, data.cached_gb, max_side

    def frames_of(self, path: Path) -> Sequence[File]:
        if path.is_dir():
            return list_frames(path)
        return [self._held(path, time, frame) for time, frame in enumerate(VideoFile(path))]

    def _held(self, path: Path, time: int, frame: np.ndarray) -> _Held:
        content = BytesIO()
        Image.fromarray(shrunk(frame, self._max_side)).save(content, "JPEG", quality=95, subsampling=0)
        self._room -= content.tell()
        if self._room < 0:
            raise UsageError(
                f"With {path}, the video files fill data.cached_gb={self._limit}. "
                "Raise it, or save each video as a folder of frames."
            )
        return _Held(path, f"{time:05d}", content.getvalue())


@_cached
def _decoded(file: File, max_side: int) -> np.ndarray:
    return shrunk(read_frame(file, side=PHOTO_SIDE), max_side)


def reel_of(name: str, frames: Sequence[File], max_side: int) -> Reel:
    return Reel(name, len(frames), lambda time: _decoded(frames[time], max_side))


@_cached
def _generated(seed: tuple[int, ...], side: int, time: int) -> np.ndarray:
    return collage(np.random.default_rng(seed), side)


def data_folder(data: ConfigDict) -> Path:
    if not (root := Path(data.root).expanduser()).exists():
        raise UsageError(f"data.root={data.root} does not exist.")
    return root


def share_of(items: Mapping[str, Item], data: ConfigDict, split: str) -> list[Item]:
    """Returns those of the named items that are in a split, with `data.val_share` held out."""
    names = list(items)
    return [items[names[index]] for index in in_split(names, held_out_names(names, data), data, split)]


def by_name(paths: Iterable[Path], root: Path) -> dict[str, Path]:
    return {path.relative_to(root).as_posix(): path for path in paths}


def _sources(path: Path, top: bool = True) -> Iterator[Path]:
    """Photographs, video files and folders of frames. Below the top, a folder of pictures of one size is a video."""
    if not path.is_dir():
        yield path
        return
    pictures = list_files(path, PICTURE_SUFFIXES)
    size = partial(image_size, side=PHOTO_SIDE)
    first = size(pictures[0]) if pictures and not top else None
    yield from [path] if first and all(size(other) == first for other in pictures[1:]) else pictures
    yield from list_files(path, VIDEO_SUFFIXES)
    for folder in list_folders(path):
        yield from _sources(folder, top=False)


def list_reels(data: ConfigDict, split: str) -> list[Reel]:
    """Of `data.root`, or generated. A whole photograph or video is in one split."""
    if not data.root:
        seeds = ((index, *split.encode()) for index in range(data.generated.count))
        return [Reel(f"scene{seed[0]:03d}", 1, partial(_generated, seed, data.generated.size)) for seed in seeds]
    root, store, reels = data_folder(data), FrameStore(data, data.max_side), []
    if not (sources := list(_sources(root))):
        raise UsageError(f"data.root={root} holds no photographs ({some(PICTURE_SUFFIXES, 3)}) and no videos.")
    for path in share_of(by_name(sources, root), data, split):
        frames = [path] if path.suffix.lower() in PICTURE_SUFFIXES and path.is_file() else store.frames_of(path)
        name = path.stem if path == root else path.relative_to(root).as_posix()
        reels += [reel_of(name, frames, data.max_side)] if frames else []
    for reel in reels * (split != "train"):
        reel.frame(0)  # Training passes over a file that it cannot read, but an evaluation would end the run.
    videos = sum(reel.length > 1 for reel in reels)
    log.info("The %s split has %d photographs and %d videos.", split, len(reels) - videos, videos)
    return reels


def long_enough(lengths: Sequence[tuple[str, int]], needed: int) -> list[bool]:
    """For each named video. The others are reported, and it is an error if they are all."""
    short = [f"{name} ({length})" for name, length in lengths if length < needed]
    if len(short) == len(lengths):
        raise UsageError(f"No video has the {needed} frames of a training clip: {some(short)}.")
    if short:
        log.warning(
            "These videos have fewer than the %d frames of a clip, and are passed over: %s.", needed, some(short)
        )
    return [length >= needed for _, length in lengths]


class Starts:
    """Numbers every place where a clip can start, over several videos."""

    def __init__(self, counts: Sequence[int]):
        self._firsts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, entry: int) -> tuple[int, int]:
        """Which video, and which frame of it."""
        video = int(np.searchsorted(self._firsts, entry, "right")) - 1
        return video, entry - int(self._firsts[video])
