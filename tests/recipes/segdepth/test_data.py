import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import jaxtrain
from jaxtrain.data.drive import Drive
from jaxtrain.engine.build import build
from jaxtrain.recipes.segdepth.data import TrainingStreams
from jaxtrain.recipes.segdepth.layouts import list_records
from jaxtrain.recipes.segdepth.monodepth import warp_neighbours
from jaxtrain.recipes.segdepth.samples import SampleContents, SampleSettings, make_sample
from tests.support import real_data
from tests.videos import pan, save_frames, save_video


def config_of(method="labels", **overrides):
    settings = {"data.labelled": 0} | {key.replace("__", "."): x for key, x in overrides.items()}
    return build(jaxtrain.load_config(f"segdepth:smoke,{method}", settings))[1]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def own_data(root, labelled=4, unlabelled=2):
    for number, frame in enumerate(pan(labelled + unlabelled)):
        save(root / f"images/{number}.jpg", frame)
        if number < labelled:
            save(root / f"masks/{number}.png", frame[..., 0] > 128)
    (root / "classes.txt").write_bytes("\ufeffdark\r\nlight grey\r\n\r\n".encode())
    return str(root)


RESIZED = SampleSettings.from_config(config_of("depth1", data__size=[72, 80], data__crop=[48, 56], data__jitter=0.0))


@given(st.integers(0, 1000))
def test_true_depth_and_pose_reproduce_a_neighbour_after_resize_crop_and_flip(seed):
    """The scenes are drawn at another size and aspect. Their depth is cropped and flipped as stored disparity is."""
    number = seed % 4
    record = list_records(config_of(data__size=[96, 128]).data, "train")[number]
    drive = Drive((number, *b"train"), (96, 128))
    inverse = np.asarray(Image.fromarray(1 / record.read_depth()).resize((80, 72), Image.Resampling.BILINEAR))
    contents = SampleContents(False, True, lambda image: np.dstack([1 / inverse, np.indices((72, 80))[1]]))
    sample = make_sample(RESIZED, record, contents, np.random.default_rng(seed))
    depth, columns = sample["disparity"][..., :1], sample["disparity"][0, :, 1]
    mirror = np.diag([columns[1] - columns[0], 1, 1, 1])
    poses = np.stack([mirror @ drive.pose(time) @ mirror for time in (-1, 1)])

    def error(camera):
        inputs = depth, sample["plain_neighbours"], camera, poses
        warped = jax.jit(warp_neighbours)(*(np.float32(x[None]) for x in inputs))[0]
        return np.abs(np.asarray(warped) - sample["image"])[:, 6:-6, 6:-6].mean()

    unwarped = np.abs(sample["plain_neighbours"].astype(int) - sample["image"])[:, 6:-6, 6:-6].mean()
    assert error(sample["camera"]) < 0.5 * unwarped  # Occlusion and interpolation leave the rest.
    for shift in ([[0, 0, 4], [0, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 4], [0, 0, 0]]):
        assert error(sample["camera"]) < min(error(sample["camera"] + sign * np.array(shift)) for sign in (-1, 1))


def test_one_jitter_serves_all_frames_and_spares_the_depth_loss():
    config, frame = config_of("depth1", data__jitter=1.0, data__crop=[32, 48], data__flip=0.0), pan(1, (32, 48))[0]
    record = list_records(config.data, "train")[0]._replace(read_frame=lambda time: frame)
    sample = make_sample(
        SampleSettings.from_config(config), record, SampleContents(False, True, None), np.random.default_rng(0)
    )
    assert (sample["neighbours"] == sample["image"]).all() and (sample["image"] != frame).any()
    assert (sample["plain_neighbours"] == frame).all() and (sample["pyramid"][0] == frame).all()


def test_cityscapes_with_sequences(tmp_path):
    for number, frame in enumerate(pan(4, (32, 64)), 18):
        save(tmp_path / f"leftImg8bit_sequence_small/train/ulm/ulm_000001_{number:06d}_leftImg8bit.jpg", frame)
    save(tmp_path / "leftImg8bit_small/train/ulm/ulm_000001_000019_leftImg8bit.jpg", pan(2, (32, 64))[1])
    save(tmp_path / "gtFine/train/ulm/ulm_000001_000019_gtFine_labelIds.png", np.tile([0, 7, 26, 33], (64, 32)))
    config = config_of("pad", data__root=str(tmp_path), data__size=[512, 1024])
    [record] = list_records(config.data, "train")
    assert (len(config.data.classes), record.read_labels()[0, :4].tolist()) == (19, [255, 0, 13, 18])
    camera = make_sample(SampleSettings.from_config(config), record, SampleContents(True, True, None))["camera"]
    np.testing.assert_allclose(camera[:2], [[1131.26, 0, 548.24], [0, 1132.65, 256.3185]], atol=1e-3)
    assert [x.has_neighbours for x in list_records(config.data, "train", every_frame=True)] == [
        False,
        True,
        True,
        False,
    ]


def test_mapillary(tmp_path):
    save(tmp_path / "training/images/a.jpg", pan(1)[0])
    save(tmp_path / "training/v1.2/labels/a.png", np.tile([0, 1, 2, 2], (24, 8)))
    (tmp_path / "config_v1.2.json").write_text(
        json.dumps({"labels": [{"readable": x} for x in ("Bird", "Curb", "Unlabeled")]})
    )
    data = config_of(data__root=str(tmp_path)).data
    assert (data.classes, list_records(data, "train")[0].read_labels()[0, :3].tolist()) == (
        ["Bird", "Curb"],
        [0, 1, 255],
    )


def test_the_real_camvid():
    config = config_of(data__root=str(real_data("CamVid")))
    values = np.unique([record.read_labels() for record in list_records(config.data, "train")])
    assert (len(TrainingStreams(config)), values.tolist()) == (12, [*range(11), 255])
    with pytest.raises(jaxtrain.UsageError, match="neighbouring frames"):
        TrainingStreams(config_of("depth1", data__root=config.data.root))


def names(config):
    source = TrainingStreams(config)
    return [sorted(record.name for record in stream.records) for stream in (source.first, source.second) if stream]


def test_each_stream_of_own_images_and_videos(tmp_path):
    root = own_data(tmp_path)
    save_frames(tmp_path / "videos/walk", pan(3))
    save_video(tmp_path / "videos/ride.mp4", pan(3))
    frames = ["ride/00001", "walk/001"]
    listed = {"data__root": root, "data__labelled_list": ["0", "3"], "data__val_share": 0.0}
    assert config_of(**listed).data.classes == ["dark", "light grey"]
    expected = {"labelled": ["0", "3"], "unlabelled": [*"1245", *frames], "all": [*"012345", *frames], "video": frames}
    for stream, second in expected.items():
        assert names(config_of("classmix", mix__stream=stream, **listed)) == [["0", "3"], second]
    assert names(config_of("depth1", **listed)) == [frames]
    assert names(config_of("pad", **listed)) == [["0", "3"], frames]
    held_out = [record.name for record in list_records(config_of(data__root=root).data, "val")]
    assert len(held_out) == 1 and held_out[0] not in names(config_of("classmix", data__root=root, mix__stream="all"))[1]


def test_a_lone_video_holds_out_its_end(tmp_path):
    data = config_of("depth1", data__root=str(save_frames(tmp_path / "walk", pan(6)))).data
    assert [[x.name[-1] for x in list_records(data, split)] for split in ("train", "val")] == [[*"123"], ["4"]]


def test_other_classes_and_black_and_white_masks_are_refused(tmp_path):
    with pytest.raises(jaxtrain.UsageError, match="has the classes dark, light grey, not a, b"):
        TrainingStreams(config_of(data__root=own_data(tmp_path, 1), data__classes=["a", "b"]))
    save(tmp_path / "masks/0.png", 255 * np.eye(24, 32))
    with pytest.raises(jaxtrain.UsageError, match="only 0 and 255"):
        TrainingStreams(config_of(data__root=str(tmp_path)))


def test_the_labelled_subset_follows_its_own_seed_or_the_runs():
    def subset(**settings):
        return names(config_of(data__labelled=3, **settings))[0]

    assert subset(seed=1) == subset(seed=2, data__labelled_seed=1) != subset(seed=2)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.full((24, 32), 7), r"masks/1.png holds the value 7, but the classes go from 0 to 1"),
        (pan(1)[0], r"masks/1.png is in colour"),
        (np.zeros((32, 24)), r"mask of 1 has 24x32 pixels, and its image 32x24"),
    ],
)
def test_a_wrong_mask_is_refused_at_start(tmp_path, mask, message):
    root = own_data(tmp_path)
    save(tmp_path / "masks/1.png", mask)
    with pytest.raises(jaxtrain.UsageError, match=message):
        TrainingStreams(config_of(data__root=root, data__val_share=0.0))


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("depthmix", {"mix__stream": "video"}, "mix.true_labels=True cannot go with mix.stream=video"),
        ("labels", {"mix__mask": "class"}, "Only the teacher's stream"),
        ("depthmix", {"mix__online_depth": True}, "use stored disparity"),
        ("classmix", {"ema__decay": 0.0}, "The EMA of the weights is the teacher"),
        ("classmix", {}, "leaves no images for mix.stream=unlabelled"),
        ("depthmix", {}, "--config.disparity.weights=runs/depth"),
        ("labels", {"data__labelled": 99}, "only 12 training images"),
    ],
)
def test_contradictions_are_refused(method, overrides, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        TrainingStreams(config_of(method, **overrides))
