import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxtrain
from jaxtrain.data.flow_files import flow_to_rgb, read_flo, write_flo
from jaxtrain.data.images import read_frame
from jaxtrain.data.motion.clips import TrainingClips, random_shot
from jaxtrain.data.motion.pairs import list_pairs
from jaxtrain.data.motion.reels import list_source_videos
from jaxtrain.errors import NothingToScore, UsageError
from tests.support import real_data
from tests.videos import pan, save_blur_pair, save_frames, save_video


def settings(root="", **overrides):
    values = {"root": str(root), "crop": 16, "generated.count": 2} | overrides
    return jaxtrain.load_config("flow", {f"data.{key.replace('__', '.')}": x for key, x in values.items()}).data


def warped(image, flow):
    pixels = np.stack(np.indices(flow.shape[:2], np.float32)[::-1], -1)
    return cv2.remap(image.astype(np.float32), pixels + np.nan_to_num(flow), None, cv2.INTER_LINEAR)


SPLITS = ("train", "val", "all")
GENERATED = settings(motion__speed=[4.0, 6.0])


@given(st.integers(0, 10**6))
def test_synthetic_flow_leads_from_one_frame_into_the_other(seed):
    shot = random_shot(
        np.random.default_rng(seed), GENERATED, list_source_videos(GENERATED, "train"), (0, 0), (64, 80), True
    )
    errors = np.abs(warped(shot.sharp(0), shot.flow(1, 0)) - shot.sharp(1))
    assert np.median(errors) < 3
    assert errors[8:-8, 8:-8].mean() < np.abs(shot.sharp(0).astype(int) - shot.sharp(1))[8:-8, 8:-8].mean()


def test_fast_footage_is_averaged_in_linear_light(tmp_path):
    save_frames(tmp_path / "flash", [np.full((24, 32, 3), 255 * (time == 7), np.uint8) for time in range(15)])
    blur = {"blur__stride": 7, "blur__sub_frames": [7, 7], "blur__exposure": [1.0, 1.0], "blur__noise": [0.0, 0.0]}
    blur["blur__shake"] = [0.0, 0.0]
    clips = TrainingClips(settings(tmp_path, motion__objects=[0, 0], **blur), 3)
    blurry, sharp = clips.clip(0, np.random.default_rng(0), range(3))
    assert len(clips) == 1
    assert (sharp[1] == 255).all()
    assert (blurry[1] == round(255 * (1 / 7) ** (1 / 2.2))).all()


def test_photographs_and_videos_are_told_apart_and_split_whole(tmp_path):
    save_frames(tmp_path / "root", pan(2))
    save_frames(tmp_path / "root/album", [*pan(1), *pan(1, (32, 24))])
    save_frames(tmp_path / "root/trips/walk", pan(3))
    save_video(tmp_path / "root/trips/ride.MP4", pan(4))
    (tmp_path / "root/._000.png").write_text("left behind")
    train, val, whole = ({x.name: x.length for x in list_source_videos(settings(tmp_path / "root"), s)} for s in SPLITS)
    assert sorted(whole.values()) == [1, 1, 1, 1, 3, 4]
    assert (len(val), len(train), train | val) == (1, 5, whole)
    with pytest.raises(NothingToScore, match="holds out none"):
        list_source_videos(settings(tmp_path / "root/trips/ride.MP4"), "val")
    with pytest.raises(UsageError, match=r"ride.MP4, the video files fill data.cached_gb"):
        list_source_videos(settings(tmp_path / "root", cached_gb=1e-9), "all")


def test_both_published_layouts_and_a_short_video(tmp_path, caplog):
    save_blur_pair(tmp_path / "train_DVD/long", 6)
    save_blur_pair(tmp_path / "train_DVD/short", 3)
    save_blur_pair(tmp_path / "train_nah/other", 4, ("blur_gamma", "sharp"))
    save_blur_pair(tmp_path / "test_DVD/unseen", 1)
    assert [pair.name for pair in list_pairs(settings(tmp_path), "val")] == ["test_DVD/unseen"]
    assert len(TrainingClips(settings(tmp_path), 4)) == 3 + 1
    assert "passed over: train_DVD/short (3)" in caplog.text
    with pytest.raises(UsageError, match="No video has the 7 frames"):
        TrainingClips(settings(tmp_path), 7)

    clips = TrainingClips(settings(tmp_path, suffix="DVD"), 4)
    assert len(clips) == 3
    for seed in range(8):  # All frames share the crop, the flip and the direction.
        blurry, sharp = clips.clip(1, np.random.default_rng(seed), range(4))
        np.testing.assert_array_equal(blurry, sharp // 2)
        assert (sharp[1:, :, :-1] == sharp[:-1, :, 1:]).all() or (sharp[1:, :, 1:] == sharp[:-1, :, :-1]).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda video: (video / "GT/001.png").unlink(), r"input/001.png has no frame of that name in .*GT"),
        (lambda video: (video / "input/002.png").unlink(), r"GT/002.png has no frame of that name in .*input"),
        (lambda video: Image.new("RGB", (9, 9)).save(video / "GT/001.png"), r"GT/001.png has 9x9 pixels, but .* 32x24"),
        (lambda video: (video / "input").rename(video / "inputs"), r"GT has no counterpart"),
    ],
)
def test_the_first_mismatch_is_named(tmp_path, damage, message):
    save_blur_pair(tmp_path / "train/a", 3)
    damage(tmp_path / "train/a")
    with pytest.raises(UsageError, match=message):
        list_pairs(settings(tmp_path), "train")


def test_a_videos_name_is_no_split(tmp_path):
    for name in ("beach", "train", "valley"):
        save_blur_pair(tmp_path / name, 1, ("Input", "gt"))
    assert [len(list_pairs(settings(tmp_path), split)) for split in SPLITS] == [2, 1, 3]


def test_flo_files_are_those_of_opencv(tmp_path):
    flow, path = np.random.default_rng(0).normal(size=(3, 5, 2)).astype(np.float32), tmp_path / "a.flo"
    write_flo(path, flow)
    np.testing.assert_array_equal(cv2.readOpticalFlow(str(path)), flow)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UsageError, match="has 131 bytes, but a flow of 5x3 takes 132"):
        read_flo(path)
    path.write_text("x")
    with pytest.raises(UsageError, match=r"not a .flo file"):
        read_flo(path)


def test_middleburys_flow_explains_its_frames():
    root = real_data("middlebury")
    flow = read_flo(root / "other-gt-flow/RubberWhale/flow10.flo")
    first, second = (read_frame(root / f"other-data/RubberWhale/frame{n}.png").astype(float) for n in (10, 11))
    assert np.isnan(flow).mean() == pytest.approx(0.016, abs=0.001)
    assert np.abs(warped(second, flow) - first).mean() < np.abs(second - first).mean() / 3


def test_the_colour_wheel():
    flow = np.array([[[0, 0], [2, 0], [-1, 0], [np.nan, np.nan]]])
    assert flow_to_rgb(flow, 2)[0].tolist() == [[255, 255, 255], [255, 0, 0], [128, 255, 255], [0, 0, 0]]
