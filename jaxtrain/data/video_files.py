"""Reading video files one frame at a time, as a player shows them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property
from itertools import chain, dropwhile, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from jaxtrain.data.images import require_max_area
from jaxtrain.data.playback import BT601, BT709, LIMITED_RANGE, UNSPECIFIED, ColourTags, Playback
from jaxtrain.errors import UsageError

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts")
_MAX_SKIPPED_FRAMES = 64  # A frame that lies further ahead is sought.
_CHECKED_FRAMES = 16
# Some cameras write metadata that is not UTF-8. PyAV accepts it by default from version 19, which removed this option.
_LENIENT_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_REPAIR_ADVICE = "Copy it again or, to use what is there, save that with: ffmpeg -i BROKEN -c copy REPAIRED.mkv"


@contextmanager
def open_container(path: Path) -> Iterator[av.container.InputContainer]:
    """FFmpeg's errors inside the `with` block become `UsageError` too."""
    try:
        with av.open(str(path.resolve()), **_LENIENT_METADATA) as container:
            yield container
    except av.FFmpegError as error:
        raise UsageError(f"Cannot read the video {path}: {error.strerror}.") from error


class _Orientation(NamedTuple):
    """What a display matrix does to a frame, in this order."""

    transposed: bool = False
    flipped_rows: bool = False
    flipped_columns: bool = False

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.transposed else pixels
        return np.ascontiguousarray(pixels[:: -1 if self.flipped_rows else 1, :: -1 if self.flipped_columns else 1])


def _read_orientation(path: Path, frame: av.VideoFrame) -> _Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    if b == c == 0:
        return _Orientation(False, d < 0, a < 0)
    if a == d == 0:
        return _Orientation(True, b < 0, c < 0)
    raise UsageError(f"The display matrix of {path} turns it by {frame.rotation}°, not by quarter turns. Re-encode it.")


def _read_colour_tags(frame: av.VideoFrame) -> ColourTags:
    if frame.format.is_rgb or frame.format.has_palette:
        return ColourTags(BT601, frame.color_primaries, frame.color_trc)
    matrix = frame.colorspace
    if matrix == UNSPECIFIED:  # Players tell HD from SD by the size.
        matrix = BT709 if frame.width >= 1280 or frame.height > 576 else BT601
    return ColourTags(matrix, frame.color_primaries, frame.color_trc, frame.color_range or LIMITED_RANGE)


class _Cursor(threading.local):
    video: "VideoFile | None" = None
    frames: Iterator[av.VideoFrame] = iter(())
    index = 0  # Of the frame that `frames` yields next.


_CURSOR = _Cursor()


class _Packets(NamedTuple):
    """What a pass over a video track shows, without decoding it."""

    stamps: list[Any]  # In ascending order. Those of a raw stream are all None.
    last_duration: int


class VideoFile:
    """An iterable of a video file's RGB uint8 frames (H, W, 3), turned and mirrored as its display matrix says."""

    def __init__(self, path: Path):
        self.path = path
        with open_container(path) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise UsageError(f"{path} has no video track.")
            require_max_area(path, stream.codec_context.height, stream.codec_context.width)
            self._track = stream.index
            first = next(container.decode(stream), None)
            if first is None:
                raise UsageError(f"{path} has no frames.")
            self._first_stamp = first.pts
            self._stored_size = first.height, first.width
            self._orientation = _read_orientation(path, first)
            self._colour = _read_colour_tags(first)
            pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
        self.pixel_aspect = 1 / pixel_aspect if self._orientation.transposed else pixel_aspect
        self.size = self._stored_size[::-1] if self._orientation.transposed else self._stored_size

    @property
    def length(self) -> int:
        """The number of frames, counted without decoding. A header may lack it, or give only its first fragment's."""
        return len(self._packets.stamps)

    @cached_property
    def playback(self) -> Playback:
        with open_container(self.path) as container:
            stream = container.streams[self._track]
            assert isinstance(stream, av.VideoStream)
            assert stream.time_base
            # A broadcast stream's clock starts at any time, and players count from there.
            has_free_clock = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
            start = Fraction(container.start_time or 0, av.time_base) if has_free_clock else Fraction(0)
            sound = self.path if container.streams.audio else None
            playback = Playback(pixel_aspect=self.pixel_aspect, colour=self._colour, sound=sound, sound_start=start)
            if not (self._stamps_identify_frames and self.length > 1):
                return playback._replace(time_base=1 / Fraction(stream.average_rate or playback.rate))
            time_base = Fraction(stream.time_base)
        stamps = [stamp - round(start / time_base) for stamp in self._packets.stamps]
        # A last duration of one tick, or of none, only says that the muxer did not know it.
        last_duration = self._packets.last_duration if self._packets.last_duration > 1 else stamps[-1] - stamps[-2]
        return playback._replace(time_base=time_base, stamps=(*stamps, stamps[-1] + last_duration))

    def __iter__(self) -> Iterator[np.ndarray]:
        expected, count = self.length, 0
        for frame in self._decode():
            yield self._pixels(frame)
            count += 1
        if count < expected and self._stamps_identify_frames:
            raise UsageError(f"{self.path} is damaged: only {count} of its {expected} frames can be decoded.")

    def frame(self, index: int) -> np.ndarray:
        """Returns one frame. Each thread keeps its latest decoder open, so that reading onwards needs no seek."""
        cursor = _CURSOR
        if not (cursor.video is self and 0 <= index - cursor.index <= _MAX_SKIPPED_FRAMES):
            cursor.frames, cursor.index = self._decode_from(index), index
        cursor.video = None  # After an error, the decoder is of no use.
        frame = next(islice(cursor.frames, index - cursor.index, None), None)
        if frame is None:
            raise UsageError(f"There is no frame {index} in {self.path}, which ends before it.")
        cursor.video, cursor.index = self, index + 1
        return self._pixels(frame)

    def _pixels(self, frame: av.VideoFrame) -> np.ndarray:
        if (frame.height, frame.width) != self._stored_size:
            raise UsageError(f"The frames of {self.path} change their size. Cut it there.")
        if frame.colorspace == UNSPECIFIED and self._colour.matrix == BT709:
            frame.colorspace = BT709
        return self._orientation.apply(frame.to_ndarray(format="rgb24"))

    @cached_property
    def _packets(self) -> _Packets:
        """Also refuses a file that is cut short."""
        timed: list[tuple[Any, int]] = []
        ends: dict[int, int] = {}  # Of each track, in its own time base.
        is_last_packet_partial = False
        with open_container(self.path) as container:
            for packet in container.demux():
                if not packet.size:
                    continue
                track, duration = packet.stream_index, packet.duration or 0
                ends[track] = max(ends.get(track, 0), (packet.pts or packet.dts or 0) + duration)
                is_last_packet_partial = packet.is_corrupt
                if track == self._track and not packet.is_discard:
                    timed.append((packet.pts, duration))
            if any(stamp is None for stamp, _ in timed):
                packets = _Packets([None] * len(timed), 0)
            else:
                timed.sort()
                packets = _Packets([stamp for stamp, _ in timed], timed[-1][1])
            if is_last_packet_partial:
                raise UsageError(f"{self.path} is cut short, in the middle of a frame. {_REPAIR_ADVICE}")
            self._require_stated_duration(container, ends, packets)
            if container.format.name == "avi" or self._first_stamp not in packets.stamps:
                return packets
        # In a video that was cut between two key frames, those before the first key frame cannot be shown.
        return packets._replace(stamps=packets.stamps[packets.stamps.index(self._first_stamp) :])

    def _require_stated_duration(
        self, container: av.container.InputContainer, ends: dict[int, int], packets: _Packets
    ) -> None:
        """Compares with the header, in those formats whose header states a duration. Others have an estimate."""
        stream, formats = container.streams[self._track], container.format.name.split(",")
        unit = stream.time_base or 0
        found = ends[self._track] * unit
        if "mov" in formats:
            stated = (stream.duration or 0) * unit
        elif "avi" in formats:
            stated = stream.frames * unit
        elif "matroska" in formats or "flv" in formats:  # Their duration is that of the longest track.
            stated = Fraction(container.duration or 0, av.time_base)
            found = max(end * (container.streams[track].time_base or 0) for track, end in ends.items())
        else:
            return
        steps = [later - earlier for earlier, later in pairwise(packets.stamps) if earlier is not None]
        # The last frame's duration may be unknown, and reordering delays a track by up to two frames.
        if stated - found > 2 * max(steps, default=packets.last_duration or 1) * unit:
            raise UsageError(
                f"{self.path} is cut short: it ends after {float(found):.2f} of its {float(stated):.2f} seconds. "
                + _REPAIR_ADVICE
            )

    @cached_property
    def _stamps_identify_frames(self) -> bool:
        """In a raw stream they do not, and neither in an AVI file with B-frames."""
        stamps = self._packets.stamps
        first_stamps = [frame.pts for frame in islice(self._decode(), _CHECKED_FRAMES)]
        return None not in stamps and len(set(stamps)) == len(stamps) and first_stamps == stamps[: len(first_stamps)]

    def _decode_from(self, index: int) -> Iterator[av.VideoFrame]:
        if 0 < index < self.length and self._stamps_identify_frames:
            stamp = self._packets.stamps[index]
            from_key_frame = dropwhile(lambda frame: not frame.key_frame, self._decode(stamp))
            frames = dropwhile(lambda frame: frame.pts is None or frame.pts < stamp, from_key_frame)
            first = next(frames, None)
            if first is not None and first.pts == stamp:  # A seek in MPEG-TS can land too late.
                return chain([first], frames)
        return islice(self._decode(), index, None)

    def _decode(self, timestamp: int | None = None) -> Iterator[av.VideoFrame]:
        """Yields the frames from the start, or from the last key frame up to `timestamp`."""
        with open_container(self.path) as container:
            stream = container.streams[self._track]
            assert isinstance(stream, av.VideoStream)
            if timestamp is not None:
                container.seek(timestamp, stream=stream)
            yield from container.decode(stream)
