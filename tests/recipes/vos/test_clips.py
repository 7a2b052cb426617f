import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain import load_config
from jaxtrain.data.masks import VOID, object_ids
from jaxtrain.recipes.vos.data import clips
from jaxtrain.recipes.vos.data.source import ClipSource
from jaxtrain.recipes.vos.data.static_clips import static_clip
from jaxtrain.recipes.vos.data.videos import DataSet, Video
from jaxtrain.recipes.vos.task import make_task
from tests.support import real_data

seeds = st.integers(0, 10**6).map(np.random.default_rng)


def settings(**data):
    return clips.ClipSettings.from_config(load_config("vos", {f"data.{key}": data[key] for key in data}).data)


def painted_video(masks):
    """Each pixel's brightness gives away its label."""
    frames = [np.dstack([mask] * 3) for mask in masks]
    return Video(
        "painted", [str(i) for i in range(len(masks))], range(len(masks)), frames.__getitem__, masks.__getitem__
    )


def stripes(*labels):
    return np.repeat(np.uint8([labels] * 96), 128 // len(labels), axis=1)


def test_positions_reflect_without_repeating_the_end():
    assert clips.reflect(np.arange(9), 4).tolist() == [0, 1, 2, 3, 2, 1, 0, 1, 2]
    assert clips.reflect(np.arange(3), 1).tolist() == [0, 0, 0]


@given(seeds, st.integers(1, 12))
def test_a_clip_starts_on_an_object_and_keeps_to_the_gap(rng, max_gap):
    times = clips.sample_times(painted_video([stripes(0, time % 2) for time in range(40)]), rng, 5, max_gap)
    assert times[0] % 2 == 1
    assert np.abs(np.diff(times)).max() <= max_gap


def test_clips_run_both_ways_and_avoid_objects_that_appear_later():
    rng, video = np.random.default_rng(0), painted_video([stripes(1, 2 * (time > 9)) for time in range(20)])
    drawn = np.array([clips.sample_times(video, rng, 3, 3) for _ in range(300)])
    assert 0.4 < np.mean(drawn[:, 1] > drawn[:, 0]) < 0.6
    assert not ((drawn[:, 0] <= 9) & (drawn.max(1) > 9)).any()


@given(seeds, st.sampled_from([49, 81, 161]))
def test_frames_and_labels_stay_aligned_and_void_stays_void(rng, crop):
    mask = stripes(0, 60, VOID, 180)
    mask[:40] = mask[:40, ::-1]
    clip = clips.video_clip(painted_video([mask] * 3), range(3), rng, settings(crop=crop, scale=[0.7, 1.3]), 10)
    assert clip.frames.shape == (3, crop, crop, 3)
    assert object_ids(clip.labels[0]) == list(range(1, clip.object_count + 1)) != []
    for label in (*object_ids(clip.labels), VOID):
        inside = cv2.erode((clip.labels[0] == label).view(np.uint8), np.ones((7, 7), np.uint8)) > 0
        assert set(clip.frames[0][inside].ravel()) <= ({VOID} if label == VOID else {60, 180})


def test_a_resized_crop_equals_a_crop_of_opencvs_resize():
    frame = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8), (128, 96))
    crop = clips._ResizedCrop(np.array([96 / 120, 128 / 160]), np.array([11, 30]), np.array([81, 81]))
    resized = {how: cv2.resize(frame, (160, 120), interpolation=how)[11:92, 30:111] for how in (0, cv2.INTER_CUBIC)}
    np.testing.assert_allclose(crop.apply_to_frame(frame).astype(int), resized[cv2.INTER_CUBIC], atol=2)
    np.testing.assert_array_equal(crop.apply_to_mask(frame[..., 0]), resized[cv2.INTER_NEAREST][..., 0])


def test_merging_pastes_objects_and_drops_those_it_hides():
    below, above = (
        clips.Clip(np.full((1, 96, 128, 3), shade, np.uint8), stripes(*labels)[None], count)
        for shade, labels, count in ((10, (1, 2, 0, 0), 2), (20, (1, 0, VOID, 1), 1))
    )
    merged = clips.merge(below, above, np.random.default_rng(0), 100, 10)
    assert (merged.labels[0, 0, ::32].tolist(), merged.object_count) == ([2, 1, 0, 2], 2)
    assert merged.frames[0, 0, ::32, 0].tolist() == [20, 10, 10, 20]


@given(seeds)
def test_no_more_objects_than_the_model_takes(rng):
    source = ClipSource(
        [DataSet("davis", [painted_video([stripes(*range(1, 17))] * 3)])], settings(merge=1.0), max_objects=4
    )
    example = source.example(0, rng)
    assert object_ids(example["labels"]) == [1, 2, 3, 4]
    assert example["object_count"] == 4


def test_a_clip_without_objects_is_always_merged():
    source = ClipSource(
        [DataSet("davis", [painted_video([stripes(label)] * 3) for label in (0, 9)])], settings(merge=0.0), 4
    )
    assert source.example(0, np.random.default_rng(0))["object_count"] == 1


def test_an_extra_reference_frame_rarely_lies_within_the_clip():
    rng, video = np.random.default_rng(0), painted_video([stripes(1)] * 40)
    drawn = np.array([clips.sample_times(video, rng, 5, 3, extra_reference=True) for _ in range(200)])
    assert drawn.shape == (200, 6)
    assert (np.abs(np.sign(np.diff(drawn[:, 1:])).sum(1)) == 4).all()  # The gaps fit, so nothing is reflected.
    assert np.mean((drawn[:, 0] - drawn[:, 1]) * (drawn[:, 0] - drawn[:, -1]) < 0) < 0.02


@given(seeds, st.sampled_from([(96, 128), (300, 40), (7, 9)]))
def test_a_static_image_becomes_a_moving_clip_whose_labels_follow(rng, size):
    mask = cv2.resize(np.uint8([[0, 0, 0], [0, 200, 0], [0, 0, 0]]), size[::-1], interpolation=cv2.INTER_NEAREST)
    clip = static_clip(np.dstack([mask] * 3), mask, 3, rng, settings(), 10)
    assert (clip.frames.shape, clip.object_count) == ((3, 81, 81, 3), 1)
    assert np.mean((clip.frames[..., 0] > 150) == (clip.labels == 1)) > 0.9
    assert (clip.labels[0] != clip.labels[1]).any()


@pytest.mark.parametrize("model", ["aott", "deaott"])
def test_davis_gives_clips_of_the_published_shape(model):
    source = make_task(load_config(f"vos:{model},pre_dav", {"data.root": str(real_data("DAVIS"))})).source()
    for entry in range(0, len(source), 11):
        example = source.example(entry, np.random.default_rng(entry))
        assert example["frames"].shape == (5, 465, 465, 3)
        assert object_ids(example["labels"]) == list(range(1, example["object_count"] + 1))


@given(seeds)
def test_labels_stay_on_their_pixels_while_the_camera_zooms_and_drifts(rng):
    video = painted_video([stripes(40, 80, 120, 160)] * 4)
    moving = settings(zoom=2.0, drift=0.3, crop=49, short_edge=96)
    clip = clips.video_clip(video, range(4), rng, moving, 4)
    for frame, labels in zip(clip.frames, clip.labels, strict=True):
        for label in object_ids(clip.labels[0]):
            brightness = np.median(clip.frames[0][clip.labels[0] == label])
            inside = cv2.erode((labels == label).view(np.uint8), np.ones((7, 7), np.uint8), borderValue=0).view(bool)
            assert (abs(frame[inside] - brightness) < 10).all()
    assert (clip.frames[0] != clip.frames[-1]).any()
