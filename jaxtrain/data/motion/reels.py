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
from jaxtrain.data.clip import is_video_file, open_clip
from jaxtrain.data.image_stacks import is_stack, with_shared_range
from jaxtrain.data.images import (
    PHOTO_SIDE,
    PICTURE_SUFFIXES,
    File,
    image_size,
    list_files,
    list_folders,
    list_frames,
    read_frame,
    shrink_to_fit,
)
from jaxtrain.data.scenes import collage
from jaxtrain.data.splits import held_out_names, split_indices
from jaxtrain.data.video_files import VIDEO_SUFFIXES
from jaxtrain.errors import UsageError, join_first_few

log = logging.getLogger(__name__)
Item = TypeVar("Item")
_cache_frames = partial(ByteCache, max_bytes=GIB // 2, max_entries=128)


class SourceVideo(NamedTuple):
    """A video with random access to its frames. A photograph is a video of length 1."""

    name: str
    length: int
    frame: Callable[[int], np.ndarray]  # Returns the frame with that index, RGB uint8 (H, W, 3).


@dataclass(frozen=True)
class _InMemoryFrame:
    """A `File` that holds one frame of a video file as a JPEG."""

    video: Path
    stem: str
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return f"frame {self.stem} of {self.video}"


class FrameStore:
    """A provider of a video's frames as files.

    Seeking in a video file is slow, so its frames are decoded once and kept in memory as JPEGs, up to `data.cached_gb`.
    """

    def __init__(self, data: ConfigDict, max_side: int):
        self._limit_gb = data.cached_gb
        self._bytes_left = data.cached_gb * GIB
        self._max_side = max_side

    def frames_of(self, path: Path) -> Sequence[File]:
        """Returns the frames of a video file or of a folder of images."""
        if path.is_dir():
            return with_shared_range(list_frames(path))
        return [self._store(path, time, frame) for time, frame in enumerate(open_clip(path).frames())]

    def _store(self, path: Path, time: int, frame: np.ndarray) -> _InMemoryFrame:
        jpeg = BytesIO()
        Image.fromarray(shrink_to_fit(frame, self._max_side)).save(jpeg, "JPEG", quality=95, subsampling=0)
        self._bytes_left -= jpeg.tell()
        if self._bytes_left < 0:
            raise UsageError(
                f"With {path}, the video files fill data.cached_gb={self._limit_gb}. "
                "Raise it, or save each video as a folder of frames."
            )
        return _InMemoryFrame(path, f"{time:05d}", jpeg.getvalue())


@_cache_frames
def _decode_frame(file: File, max_side: int) -> np.ndarray:
    return shrink_to_fit(read_frame(file, side=PHOTO_SIDE), max_side)


@_cache_frames
def _generate_frame(seed: tuple[int, ...], side: int, time: int) -> np.ndarray:
    return collage(np.random.default_rng(seed), side)


def source_video_from_files(name: str, frames: Sequence[File], max_side: int) -> SourceVideo:
    """Returns a video that decodes its frames on demand, scaled down to `max_side`."""
    return SourceVideo(name, len(frames), lambda time: _decode_frame(frames[time], max_side))


def data_folder(data: ConfigDict) -> Path:
    """Returns `data.root` as a path, which must exist."""
    root = Path(data.root).expanduser()
    if not root.exists():
        raise UsageError(f"data.root={data.root} does not exist.")
    return root


def items_in_split(items: Mapping[str, Item], data: ConfigDict, split: str) -> list[Item]:
    """Returns the items in a split, where `data.val_share` of them is held out by name."""
    names = list(items)
    indices = split_indices(names, held_out_names(names, data), data, split)
    return [items[names[index]] for index in indices]


def paths_by_relative_name(paths: Iterable[Path], root: Path) -> dict[str, Path]:
    """Returns the paths keyed by their path relative to `root`."""
    return {path.relative_to(root).as_posix(): path for path in paths}


def _walk_sources(path: Path, is_root: bool = True) -> Iterator[Path]:
    """Yields photographs, video files and folders of frames. A subfolder whose images have one size is a video."""
    if not path.is_dir():
        yield path
        return
    images = list_files(path, PICTURE_SUFFIXES)
    if images and not is_root and not is_stack(images[0]) and _have_one_size(images):
        yield path
    else:
        yield from images
    yield from list_files(path, VIDEO_SUFFIXES)
    for folder in list_folders(path):
        yield from _walk_sources(folder, is_root=False)


def _have_one_size(images: Sequence[Path]) -> bool:
    first_size = image_size(images[0], PHOTO_SIDE)
    return all(image_size(image, PHOTO_SIDE) == first_size for image in images[1:])


def list_source_videos(data: ConfigDict, split: str) -> list[SourceVideo]:
    """Returns a split's photographs and videos, or synthetic ones if `data.root` is empty. No video is cut in two."""
    if not data.root:
        return [
            SourceVideo(f"scene{index:03d}", 1, partial(_generate_frame, (index, *split.encode()), data.generated.size))
            for index in range(data.generated.count)
        ]
    root = data_folder(data)
    sources = list(_walk_sources(root))
    if not sources:
        raise UsageError(
            f"data.root={root} holds no photographs ({join_first_few(PICTURE_SUFFIXES, 3)}) and no videos."
        )
    store = FrameStore(data, data.max_side)
    reels = []
    for path in items_in_split(paths_by_relative_name(sources, root), data, split):
        is_photograph = not (path.is_dir() or is_video_file(path))
        frames = [path] if is_photograph else store.frames_of(path)
        name = path.stem if path == root else path.relative_to(root).as_posix()
        if frames:
            reels.append(source_video_from_files(name, frames, data.max_side))
    if split != "train":
        # Training skips an unreadable file, but one in an evaluation would end the run, so it must show up now.
        for reel in reels:
            reel.frame(0)
    video_count = sum(reel.length > 1 for reel in reels)
    log.info("The %s split has %d photographs and %d videos.", split, len(reels) - video_count, video_count)
    return reels


def check_video_lengths(lengths: Sequence[tuple[str, int]], needed: int) -> None:
    """Logs the videos, as (name, length), that have fewer than `needed` frames. Raises `UsageError` if all do."""
    too_short = [f"{name} ({length})" for name, length in lengths if length < needed]
    if len(too_short) == len(lengths):
        raise UsageError(f"No video has the {needed} frames of a training clip: {join_first_few(too_short)}.")
    if too_short:
        log.warning(
            "These videos have fewer than the %d frames of a clip, and are passed over: %s.",
            needed,
            join_first_few(too_short),
        )


class ClipStarts:
    """A flat index over the frames at which a clip can start, given how many of them each video has."""

    def __init__(self, counts: Sequence[int]):
        self._offsets = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, entry: int) -> tuple[int, int]:
        """Returns the index of the video and the frame within it."""
        video = int(np.searchsorted(self._offsets, entry, "right")) - 1
        return video, entry - int(self._offsets[video])
