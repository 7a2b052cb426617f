"""A video is read whole and as a player shows it, and one that is made from it plays in step with it."""

from fractions import Fraction

import av
import numpy as np
import pytest

from jaxtrain.data.clip import open_clip
from jaxtrain.data.footage import open_footage, open_frame_writer
from jaxtrain.errors import UsageError
from tests.support import CASES

NOISE = np.random.default_rng(0).integers(0, 256, (48, 32, 48, 3), np.uint8)
SAMPLE_RATE = 48_000


def write_video(path, audio_codec=None, options=None):
    """Two seconds of noise, with a beep that starts after one."""
    with av.open(path, "w", options=options or {}) as container:
        video = container.add_stream("libx264", 24, {"g": "12"}, height=32, width=48)
        audio = container.add_stream(audio_codec, SAMPLE_RATE, layout="mono") if audio_codec else None
        for frame in NOISE:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(video.encode())
        if audio:
            samples = np.arange(2 * SAMPLE_RATE, dtype=np.float32)
            beep = av.AudioFrame.from_ndarray((np.sin(samples / 10) / 2 * (samples > SAMPLE_RATE))[None], "flt", "mono")
            beep.sample_rate, beep.pts = SAMPLE_RATE, 0
            container.mux([*audio.encode(beep), *audio.encode()])
    return path


def rewritten(source, folder):
    footage = open_footage(source)
    with open_frame_writer(footage, folder / "copy") as save:
        for frame in footage.frames:
            save(frame)
    return folder / "copy.mp4"


def decoded(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def seconds_from_first_frame_to_beep(path):
    with av.open(path) as container:
        for frame in container.decode(audio=0):
            samples = frame.to_ndarray()[0]
            loud = abs(samples) > (0.2 if samples.dtype.kind == "f" else 0.2 * np.iinfo(samples.dtype).max)
            if loud.any():
                return frame.time + loud.argmax() / frame.sample_rate - decoded(path)[0].time
    return None


@pytest.mark.parametrize("name", ["mirrored", "portrait", "portrait_mirrored"])
def test_the_whole_display_matrix_is_applied(name):
    frame = open_clip(CASES / f"mirrored-video/{name}.mp4").frame(0).astype(int)
    assert frame.shape == (48, 64, 3)
    np.testing.assert_allclose(np.argwhere(frame[..., 0] - frame[..., 1] > 100).mean(0), (12, 10), atol=1.5)


@pytest.mark.parametrize(
    "name", ["variable-rate/vfr.mp4", "gif-webm/browser.webm", "gif-webm/cam.webm", "gif-webm/clip.gif"]
)
def test_time_stamps_are_kept(tmp_path, name):
    source, copy = decoded(CASES / name), decoded(rewritten(CASES / name, tmp_path))
    np.testing.assert_allclose([frame.time for frame in copy], [frame.time for frame in source], atol=1e-6)
    assert copy[-1].time >= 0.7


def test_the_pixel_aspect_is_kept(tmp_path):
    with av.open(rewritten(CASES / "anamorphic/wide.mp4", tmp_path)) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(3, 2)


def test_hdr_keeps_its_tags_and_its_values(tmp_path):
    source, copy = decoded(CASES / "hdr/hlg.mov")[0], decoded(rewritten(CASES / "hdr/hlg.mov", tmp_path))[0]
    assert (copy.colorspace, copy.color_primaries, copy.color_trc) == (9, 9, 18)  # BT.2020 and HLG, in H.273's codes.
    assert abs(copy.to_ndarray(format="yuv420p").astype(int) - source.to_ndarray(format="yuv420p")).mean() < 2


@pytest.mark.parametrize(("size", "red"), [((720, 1280), (63, 102, 240)), ((480, 640), (81, 90, 240))])
def test_untagged_video_is_bt709_in_hd_and_bt601_below(tmp_path, size, red):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 24, {"qp": "0"}, height=size[0], width=size[1], pix_fmt="yuv444p")
        planes = np.uint8(red)[:, None, None] * np.ones(size, np.uint8)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")), *stream.encode()])
    for path in (tmp_path / "a.mp4", rewritten(tmp_path / "a.mp4", tmp_path)):
        np.testing.assert_allclose(open_clip(path).frame(0)[9, 9], (255, 0, 0), atol=4)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "aac"),
        ("a.mov", "pcm_s16le"),
        ("a.mkv", "flac"),
        ("a.mkv", "libopus"),
        ("a.mts", "ac3"),
        ("a.mts", "aac"),
    ],
)
def test_the_sound_is_kept_in_step(tmp_path, name, codec):
    source = write_video(tmp_path / name, codec)
    expected = seconds_from_first_frame_to_beep(source)
    assert expected == pytest.approx(1, abs=0.05)
    assert seconds_from_first_frame_to_beep(rewritten(source, tmp_path)) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("share", [0.5, 0.9])
@pytest.mark.parametrize("suffix", ["mkv", "mp4", "avi", "flv"])
def test_a_video_that_is_cut_short_is_refused(tmp_path, suffix, share):
    path = write_video(tmp_path / f"a.{suffix}", options={"movflags": "faststart"} if suffix == "mp4" else {})
    assert len(list(open_clip(path).frames())) == len(NOISE)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UsageError, match=rf"a.{suffix} is cut short"):
        open_clip(path)
