"""Writing a video that plays in step with the one that its frames came from, and looks and sounds like it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from av.video.reformatter import Colorspace

from jaxtrain.data.playback import BT601, BT709, Playback
from jaxtrain.data.video_files import open_container

# The conversion from RGB for each matrix that can be kept, by its code in H.273.
_CONVERSIONS = {
    BT709: Colorspace.ITU709,
    5: Colorspace.ITU601,
    BT601: Colorspace.ITU601,
    7: Colorspace.SMPTE240M,
    9: Colorspace.BT2020,
}
_COPIED_AUDIO = ("aac", "mp3", "ac3", "eac3", "opus", "alac")  # MP4 players know these. Others are encoded as AAC.
_AAC_RATE = 48_000


class VideoWriter:
    """A context manager that writes RGB uint8 frames (H, W, 3) of one size to an MP4 file, as 8-bit H.264.

    The usual 4:2:0 chroma subsampling needs even sides, so an odd side is padded by a pixel. A `faithful` writer
    compresses less, and keeps an odd side by switching to 4:4:4, which fewer players support.
    """

    def __init__(self, path: Path, playback: Playback, faithful: bool = False):
        path.parent.mkdir(parents=True, exist_ok=True)
        self._playback, self._faithful = playback, faithful
        self._encoded_frames = self._muxed_frames = 0
        self._files = ExitStack()
        self._container = self._files.enter_context(av.open(str(path.resolve()), "w"))
        # Without B-frames, packets come in the frames' order, and each can be given its exact duration.
        options = {"preset": "veryfast", "crf": "14" if faithful else "23", "bf": "0"}
        self._stream = self._container.add_stream("libx264", playback.rate.limit_denominator(1001), options)
        codec, colour = self._stream.codec_context, playback.colour
        self._stream.time_base = codec.time_base = playback.time_base
        codec.sample_aspect_ratio = playback.pixel_aspect
        codec.colorspace = colour.matrix if colour.matrix in _CONVERSIONS else BT601
        codec.color_primaries, codec.color_trc, codec.color_range = colour.primaries, colour.transfer, colour.range
        self._sound = None
        if playback.sound:
            source = self._files.enter_context(open_container(playback.sound))
            self._sound = _Sound(source, self._container, playback.sound_start)

    def write(self, frame: np.ndarray) -> None:
        odd_height, odd_width = (side % 2 for side in frame.shape[:2])
        padding = ((0, 0), (0, 0)) if self._faithful else ((0, odd_height), (0, odd_width))
        frame = np.pad(frame, (*padding, (0, 0)), mode="edge")
        codec = self._stream.codec_context
        if not codec.is_open:
            codec.height, codec.width = frame.shape[:2]
            codec.pix_fmt = "yuv444p" if self._faithful and (odd_height or odd_width) else "yuv420p"
        picture = av.VideoFrame.from_ndarray(frame, format="rgb24").reformat(
            format=codec.pix_fmt, dst_colorspace=_CONVERSIONS[codec.colorspace], dst_color_range=codec.color_range
        )
        picture.pts, picture.time_base = self._playback.stamp(self._encoded_frames), self._playback.time_base
        self._encoded_frames += 1
        self._mux(self._stream.encode(picture))

    def _mux(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            start, end = map(self._playback.stamp, (self._muxed_frames, self._muxed_frames + 1))
            packet.duration = end - start
            self._container.mux(packet)
            self._muxed_frames += 1
            if self._sound:
                self._sound.write_until(end * self._playback.time_base)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if self._stream.codec_context.is_open and not error_type:
                self._mux(self._stream.encode())
                if self._sound:
                    self._sound.write_until(math.inf)
        finally:
            self._files.close()


class _Sound:
    """Carries a file's audio tracks over, a little at a time, so that they are interleaved with the frames."""

    def __init__(self, source: av.container.InputContainer, target: av.container.OutputContainer, start: Fraction):
        self._target, self._start = target, start
        # FFmpeg has no codec context for a track that it cannot decode, such as an iPhone's spatial audio.
        tracks = [track for track in source.streams.audio if track.codec_context and track.codec_context.sample_rate]
        self._packets: Iterator[av.Packet] = source.demux(tracks) if tracks else iter(())
        self._copies: dict[int, av.AudioStream] = {}
        self._encoders: dict[int, av.AudioStream] = {}
        for track in tracks:
            if track.codec_context.codec.canonical_name in _COPIED_AUDIO:
                self._copies[track.index] = target.add_stream_from_template(track)
            else:
                layout = "mono" if track.codec_context.channels == 1 else "stereo"
                self._encoders[track.index] = target.add_stream("aac", _AAC_RATE, layout=layout)
        self._time: float | Fraction = -math.inf

    def write_until(self, seconds: float | Fraction) -> None:
        while self._time < seconds and (packet := next(self._packets, None)) is not None:
            if packet.pts is not None:
                packet.pts = packet.dts = packet.pts - round(self._start / packet.time_base)
                self._time = packet.pts * packet.time_base
            track = packet.stream.index
            if track in self._encoders:
                frames: list[Any] = packet.decode()
                # An empty packet ends the track, and None flushes the encoder.
                for frame in frames if packet.size else [*frames, None]:
                    self._target.mux(self._encoders[track].encode(frame))
            elif packet.size:
                packet.stream = self._copies[track]
                self._target.mux(packet)
