"""Video files, read and written one frame at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from io import BytesIO
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from PIL import Image

from jaxtrain.data.images import require_max_area
from jaxtrain.errors import UsageError

DEFAULT_RATE = Fraction(24)
_CHUNK_PIXELS = 2**27  # About 200 MB of decoded frames.
_MAX_SKIPPED_FRAMES = 64  # A frame that lies further ahead is sought.
_CHECKED_FRAMES = 16
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts")
# Some cameras write metadata that is not UTF-8. PyAV accepts it by default from version 19, which removed this option.
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


class _Cursor(threading.local):
    video: "VideoFile | None" = None
    frames: Iterator[av.VideoFrame] = iter(())
    index = 0  # Of the frame that `frames` yields next.


_CURSOR = _Cursor()


class VideoFile:
    """An iterable of a video file's RGB uint8 frames (H, W, 3), rotated upright as its metadata says."""

    def __init__(self, path: Path):
        self.path = path
        with self._open() as container:
            if not container.streams.video:
                raise UsageError(f"{path} has no video track.")
            stream = container.streams.video[0]
            require_max_area(path, stream.codec_context.height, stream.codec_context.width)
            self._area = stream.codec_context.height * stream.codec_context.width
            self.rate = Fraction(stream.average_rate or DEFAULT_RATE)

    @property
    def length(self) -> int:
        """The number of frames, counted without decoding. A header may lack it, or give only its first fragment's."""
        return len(self._timestamps)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(_upright_pixels, self._decode())

    def frame(self, index: int) -> np.ndarray:
        """Returns one frame. Each thread keeps its latest decoder open, so that reading onwards needs no seek."""
        cursor = _CURSOR
        if not (cursor.video is self and 0 <= index - cursor.index <= _MAX_SKIPPED_FRAMES):
            cursor.frames, cursor.index = self._decode_from(index), index
        cursor.video = None  # After an error, the decoder is of no use.
        [frame] = self._take(islice(cursor.frames, index - cursor.index, None), index, index + 1)
        cursor.video, cursor.index = self, index + 1
        return _upright_pixels(frame)

    def backward(self, last: int) -> Iterator[np.ndarray]:
        """Yields the frames from index `last` down to 0. They are decoded in chunks, so that memory is bounded."""
        chunk_length = max(1, _CHUNK_PIXELS // max(1, self._area))
        for end in range(last + 1, 0, -chunk_length):
            start = max(0, end - chunk_length)
            yield from map(_upright_pixels, reversed(self._take(self._decode_from(start), start, end)))

    def _take(self, frames: Iterator[av.VideoFrame], start: int, end: int) -> list[av.VideoFrame]:
        taken = list(islice(frames, end - start))
        if len(taken) < end - start:
            raise UsageError(f"There is no frame {start + len(taken)} in {self.path}, which ends before it.")
        return taken

    @cached_property
    def _timestamps(self) -> list[Any]:
        """Each frame's time stamp, in ascending order. Those of a raw stream are all None."""
        with self._reading() as container:
            stamps: list[Any] = [x.pts for x in container.demux(video=0) if x.size and not x.is_discard]
        return stamps if None in stamps else sorted(stamps)

    @cached_property
    def _can_seek(self) -> bool:
        """Whether the time stamps identify the frames. In an AVI file with B-frames they do not."""
        stamps = self._timestamps
        first_stamps = [frame.pts for frame in islice(self._decode(), _CHECKED_FRAMES)]
        return None not in stamps and len(set(stamps)) == len(stamps) and first_stamps == stamps[:_CHECKED_FRAMES]

    def _decode_from(self, index: int) -> Iterator[av.VideoFrame]:
        if 0 < index < self.length and self._can_seek:
            stamp = self._timestamps[index]
            from_key_frame = dropwhile(lambda frame: not frame.key_frame, self._decode(stamp))
            frames = dropwhile(lambda frame: frame.pts is None or frame.pts < stamp, from_key_frame)
            first = next(frames, None)
            if first is not None and first.pts == stamp:  # A seek in MPEG-TS can land too late.
                return chain([first], frames)
        return islice(self._decode(), index, None)

    def _decode(self, timestamp: int | None = None) -> Iterator[av.VideoFrame]:
        """Yields the frames from the start, or from the last key frame up to `timestamp`."""
        with self._reading() as container:
            if timestamp is not None:
                container.seek(timestamp, stream=container.streams.video[0])
            yield from container.decode(video=0)

    @contextmanager
    def _reading(self) -> Iterator[av.container.InputContainer]:
        with self._open() as container:
            try:
                yield container
            except av.FFmpegError as error:
                raise UsageError(f"Cannot read all of the video {self.path}: {error.strerror}.") from error

    def _open(self) -> av.container.InputContainer:
        try:
            return av.open(str(self.path.resolve()), **_LENIENT_METADATA)
        except av.FFmpegError as error:
            raise UsageError(f"Cannot read the video {self.path}: {error.strerror}.") from error


@dataclass(frozen=True)
class FrameOfVideo:
    """A frame as a `File`, named by its index. `pixels` is much faster than decoding `read_bytes`."""

    video: VideoFile
    index: int

    @property
    def stem(self) -> str:
        return f"{self.index:05d}"

    def pixels(self) -> np.ndarray:
        return self.video.frame(self.index)

    def read_bytes(self) -> bytes:
        Image.fromarray(self.pixels()).save(encoded := BytesIO(), "png", compress_level=1)
        return encoded.getvalue()

    def __str__(self) -> str:
        return f"{self.video.path}/{self.stem}.png"


def _upright_pixels(frame: av.VideoFrame) -> np.ndarray:
    quarter_turns = round(frame.rotation / 90)
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), quarter_turns))


class VideoWriter:
    """A context manager that writes RGB uint8 frames (H, W, 3) of one size to an MP4 file, as H.264.

    The usual 4:2:0 chroma subsampling needs even sides, so an odd side is padded by a pixel. A `faithful` writer
    compresses less, and keeps an odd side by switching to 4:4:4, which fewer players support.
    """

    def __init__(self, path: Path, rate: Fraction, faithful: bool = False):
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(str(path.resolve()), "w")
        self._faithful = faithful
        options = {"preset": "veryfast", "crf": "14" if faithful else "23", "colorspace": "smpte170m"}
        self._stream = self._container.add_stream("libx264", rate.limit_denominator(1001), options)

    def write(self, frame: np.ndarray) -> None:
        odd_height, odd_width = (side % 2 for side in frame.shape[:2])
        padding = ((0, 0), (0, 0)) if self._faithful else ((0, odd_height), (0, odd_width))
        frame = np.pad(frame, (*padding, (0, 0)), mode="edge")
        codec = self._stream.codec_context
        if not codec.is_open:
            codec.height, codec.width = frame.shape[:2]
            codec.pix_fmt = "yuv444p" if self._faithful and (odd_height or odd_width) else "yuv420p"
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._stream.codec_context.is_open:
            self._container.mux(self._stream.encode())
        self._container.close()
