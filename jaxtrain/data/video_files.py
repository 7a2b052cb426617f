"""Video files, read and written one frame at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, Self

import av
import numpy as np

from jaxtrain.data.images import require_max_area
from jaxtrain.errors import UsageError

DEFAULT_RATE = Fraction(24)
_CHUNK_PIXELS = 2**27  # About 200 MB of decoded frames.
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts")
# Some cameras write metadata that is not UTF-8. PyAV accepts it by default from version 19, which removed this option.
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


class VideoFile:
    """An iterable of a video file's RGB uint8 frames (H, W, 3), rotated upright as its metadata says."""

    def __init__(self, path: Path):
        self._path = path
        with self._open() as container:
            if not container.streams.video:
                raise UsageError(f"{path} has no video track.")
            stream = container.streams.video[0]
            require_max_area(path, stream.codec_context.height, stream.codec_context.width)
            self._area = stream.codec_context.height * stream.codec_context.width
            self.rate = Fraction(stream.average_rate or DEFAULT_RATE)

    @cached_property
    def length(self) -> int:
        """The number of frames, counted without decoding. A header may lack it, or give only its first fragment's."""
        with self._reading() as container:
            return sum(packet.size > 0 and not packet.is_discard for packet in container.demux(video=0))

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(_upright_pixels, self._decode())

    def backward(self, last: int) -> Iterator[np.ndarray]:
        """Yields the frames from index `last` down to 0. They are decoded in chunks, so that memory is bounded."""
        timestamps = [frame.pts for frame in islice(self._decode(), last + 1)]
        if len(timestamps) <= last:
            raise UsageError(f"There is no frame {last} in {self._path}, which ends at frame {len(timestamps) - 1}.")
        can_seek = None not in timestamps and len(set(timestamps)) == len(timestamps)
        chunk_length = max(1, _CHUNK_PIXELS // max(1, self._area))
        for end in range(last + 1, 0, -chunk_length):
            start = max(0, end - chunk_length)
            chunk = self._seek_frames(timestamps[start:end]) if can_seek else []
            # Raw streams have no timestamps, and a seek in MPEG-TS can land too late. Those are read from their start.
            yield from map(_upright_pixels, reversed(chunk or list(islice(self._decode(), start, end))))

    def _seek_frames(self, timestamps: list[Any]) -> list[av.VideoFrame]:
        """Returns the consecutive frames with these timestamps, or none if seeking does not find them."""
        with suppress(UsageError):
            from_key_frame = dropwhile(lambda frame: not frame.key_frame, self._decode(timestamps[0]))
            frames = list(islice(dropwhile(lambda frame: frame.pts != timestamps[0], from_key_frame), len(timestamps)))
            if [frame.pts for frame in frames] == timestamps:
                return frames
        return []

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
                raise UsageError(f"Cannot read all of the video {self._path}: {error.strerror}.") from error

    def _open(self) -> av.container.InputContainer:
        try:
            return av.open(str(self._path.resolve()), **_LENIENT_METADATA)
        except av.FFmpegError as error:
            raise UsageError(f"Cannot read the video {self._path}: {error.strerror}.") from error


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
