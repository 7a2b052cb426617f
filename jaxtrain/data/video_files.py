"""Video files, read and written one frame at a time."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av
import numpy as np

from jaxtrain.data.images import require_max_area
from jaxtrain.errors import UsageError

DEFAULT_RATE = Fraction(24)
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
            self.rate = Fraction(stream.average_rate or DEFAULT_RATE)
            self.length = stream.frames or None  # Some containers do not store the number of frames.

    def __iter__(self) -> Iterator[np.ndarray]:
        with self._open() as container:
            try:
                for frame in container.decode(video=0):
                    quarter_turns = round(frame.rotation / 90)
                    yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), quarter_turns))
            except av.FFmpegError as error:
                raise UsageError(f"Cannot read all of the video {self._path}: {error.strerror}.") from error

    def _open(self) -> av.container.InputContainer:
        try:
            return av.open(str(self._path.resolve()), **_LENIENT_METADATA)
        except av.FFmpegError as error:
            raise UsageError(f"Cannot read the video {self._path}: {error.strerror}.") from error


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
