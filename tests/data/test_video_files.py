import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from jaxtrain.data import clip
from jaxtrain.data.playback import Playback
from jaxtrain.data.scenes import Scene
from jaxtrain.data.video_files import VideoFile
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.errors import UsageError

FRAMES = np.array([Scene([0], (63, 96), (2, 2)).render(time)[0] for time in range(5)])


@pytest.fixture
def video(tmp_path):
    with VideoWriter(tmp_path / "a: clip.mp4", Playback(Fraction(1001, 30000))) as writer:
        for frame in FRAMES:
            writer.write(frame)
    return tmp_path / "a: clip.mp4"


def test_a_round_trip_with_an_odd_height(video):
    read = VideoFile(video)
    assert (read.length, read.playback.rate) == (5, Fraction(30000, 1001))
    assert np.abs(np.array(list(read))[:, :63].astype(int) - FRAMES).mean() < 8


def test_a_phones_rotation_tag_is_applied_as_opencv_does(video):
    def matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    head, header, track = video.read_bytes().partition(b"tkhd")
    video.write_bytes(head + header + track.replace(matrix(1, 0, 0, 1), matrix(0, 1, -1, 0), 1))
    first, expected = next(iter(VideoFile(video))), cv2.VideoCapture(str(video)).read()[1][..., ::-1]
    assert first.shape == (96, 64, 3)
    assert np.abs(first.astype(int) - expected).mean() < 3


def test_another_kind_of_file_is_named():
    with pytest.raises(UsageError, match=r"Cannot read the video .*test_video_files.py"):
        VideoFile(Path(__file__))


def test_a_tag_that_is_not_utf8_is_no_obstacle(video):
    frames = len(list(VideoFile(video)))
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(list(VideoFile(video))) == frames > 0


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "h264"])
def test_frames_come_backwards_in_chunks_as_they_do_forwards(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(clip, "_CHUNK_PIXELS", 7 * 32 * 48)
    texture = np.random.default_rng(0).integers(0, 256, (32, 100, 3), np.uint8)
    with av.open(path := tmp_path / f"clip.{suffix}", "w") as container:
        stream = container.add_stream("libx264", 24, {"g": "10", "bf": "2", "sc_threshold": "0"})
        stream.height, stream.width = 32, 48
        for time in range(45):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, time : time + 48].copy(), "rgb24")))
        container.mux(stream.encode())
    video = VideoFile(path)
    np.testing.assert_array_equal(list(clip.open_clip(path).frames_backward(40)), list(video)[40::-1])
    order = [30, 31, 38, 9, 10, 0, 44, 20]
    np.testing.assert_array_equal([video.frame(index) for index in order], np.array(list(video))[order])
    with pytest.raises(UsageError, match="no frame 45"):
        video.frame(45)


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "frag_keyframe"}), ("a.mkv", {})])
def test_the_length_is_right_where_the_header_is_not(tmp_path, name, options):
    with av.open(tmp_path / name, "w", options=options) as container:
        stream = container.add_stream("libx264", 24, {"g": "10"})
        stream.height, stream.width = 32, 48
        for _ in range(35):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 48, 3), np.uint8), "rgb24")))
        container.mux(stream.encode())
    assert VideoFile(tmp_path / name).length == 35
