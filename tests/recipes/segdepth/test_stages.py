"""Depth first, and then what builds on it."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.images import read_image
from jaxtrain.data.video_files import VideoFile
from jaxtrain.engine.build import build, make_loader, unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.nn.backbones.resnet import ResNet
from jaxtrain.recipes.segdepth.data import TrainingStreams
from jaxtrain.recipes.segdepth.pretrained import adapt_tensors, pretrained_variables
from jaxtrain.weights.files import read_metadata, to_safetensors
from jaxtrain.weights.torch_layout import to_torch
from tests.support import named_noise, read_rows
from tests.videos import pan, save_video

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("segdepth")]
BRIEF = {"steps": 2, "log_every": 1, "batch_size": 4}


def config_of(method, overrides):
    return build(jaxtrain.load_config(f"segdepth:smoke,{method}", BRIEF | overrides))[1]


def exported(run, path, *flags):
    assert main(["--mode=export", f"--workdir={run}", f"--output={path}", *flags]) == 0
    return safetensors.numpy.load_file(path)


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    path = tmp_path_factory.mktemp("segdepth") / "imagenet.safetensors"
    shapes = jax.eval_shape(ResNet((1, 1, 1, 1), width=4).init, jax.random.key(0), np.zeros((1, 32, 32, 3)))
    path.write_bytes(to_safetensors(named_noise(shapes), {}))
    return path


@pytest.fixture(scope="module")
def depth(imagenet):
    settings = {"model.pretrained": str(imagenet), "optimizer.frozen": ["encoder.*"], "model.pose.frames": "all"}
    jaxtrain.train(config_of("depth2", settings | {"model.frozen_statistics": True}), imagenet.parent / "depth")
    return imagenet.parent / "depth"


def test_a_frozen_encoder_stays_at_no_distance_from_imagenet(depth, imagenet, tmp_path):
    last = read_rows(depth)[-1]
    assert last["train/loss_feature"] < 1e-3 and last["train/skipped"] == 0
    assert {"eval/loss_mono", "eval/abs_rel", "eval/constant_abs_rel"} < last.keys()
    encoder = exported(depth, tmp_path / "encoder.safetensors", "--config.export.tensors=encoder.*")
    np.testing.assert_equal(encoder, {f"encoder.{k}": x for k, x in safetensors.numpy.load_file(imagenet).items()})


def test_each_group_loads_on_its_own(depth, imagenet, tmp_path):
    decoder = exported(depth, tmp_path / "depth.safetensors", "--config.export.tensors=depth.*")
    config = config_of(
        "depth1", {"model.load.depth": f"{tmp_path}/depth.safetensors", "model.pose.pretrained": str(imagenet)}
    )
    loaded = to_torch(pretrained_variables(config, variable_shapes(unresolved_task(config))))
    np.testing.assert_equal({name: x for name, x in loaded.items() if not name.startswith("pose.encoder.")}, decoder)
    stem = safetensors.numpy.load_file(imagenet)["conv1.weight"]
    np.testing.assert_allclose(loaded["pose.encoder.conv1.weight"], np.hstack([stem, stem]) / 2)


def test_transfer_starts_its_decoder_from_depths(depth, tmp_path):
    tensors = exported(depth, tmp_path / "all.safetensors")
    taken = adapt_tensors(config_of("transfer", {}), tensors)
    assert {name.partition(".")[0] for name in taken} == {"encoder", "segmentation"}
    assert taken["segmentation.decoder.stage0.1.conv.weight"] is tensors["depth.decoder.stage0.1.conv.weight"]


def test_disparity_is_cached_by_weights_and_feeds_berhu_and_mixing(depth, tmp_path):
    def folders_after(weights):
        settings = {
            "disparity.weights": str(weights),
            "disparity.cache": f"{tmp_path}/cache",
            "loss.weights.pseudo_depth": 1.0,
        }
        TrainingStreams(config := config_of("depthmix", settings | {"model.depth": True, "mix.mask": "depthhist"}))
        return config, {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*/*.png")}

    tensors = exported(depth, same := tmp_path / "same.safetensors")
    config, first = folders_after(depth)
    assert len(first) == 12 and folders_after(same)[1] == first
    tensors["depth.disparity.0.bias"] += 1
    (tmp_path / "other.safetensors").write_bytes(to_safetensors(tensors, read_metadata(same)))
    assert len(folders_after(tmp_path / "other.safetensors")[1]) == 24

    task = unresolved_task(config)
    batch, plan = next(make_loader(task, config).batches()).arrays, jaxtrain.Plan.from_config(task, config)
    assert np.ptp(batch["second"]["disparity"]) > 200
    state = jax.eval_shape(lambda x: jaxtrain.init_state(plan, x), variable_shapes(task))
    _, metrics = jax.eval_shape(lambda x: jaxtrain.train_step(plan, x, batch), state)
    assert {"loss_pseudo_depth", "loss_consistency"} < metrics.keys()


@pytest.fixture(scope="module")
def pad(depth):
    settings = {
        "mix.unmixed_too": True,
        "loss.confidence": 0.1,
        "loss.consistency_from": 0.5,
        "loss.weights.consistency": 2.0,
        "loss.weights.mono": 3.0,
    }
    settings |= {
        "model.pose.frames": "all",
        "optimizer.clip": 1.0,
        "optimizer.clip_only": ["encoder.*", "segmentation.*"],
    }
    jaxtrain.train(config_of("pad", settings | {"model.rematerialise": True}), depth.parent / "pad", depth)
    return depth.parent / "pad"


@pytest.mark.parametrize(("step", "taught"), [(1, 0), (2, 2)])
def test_the_multi_task_step_sums_its_terms_and_the_teachers_count_late(pad, step, taught):
    row = next(row for row in read_rows(pad) if row["step"] == step)
    weights = {"segmentation": 1, "mono": 3, "mono_unlabelled": 3, "consistency": taught, "consistency_unmixed": taught}
    terms = {name: row[f"train/loss_{name}"] for name in weights}
    assert min(terms.values()) > 0
    assert row["train/loss"] == pytest.approx(sum(weights[name] * terms[name] for name in weights), rel=1e-4)
    assert list(pad.glob("pictures/train/mixing*"))


def test_a_video_gets_labels_and_depth_at_its_own_size(pad, tmp_path):
    video = save_video(tmp_path / "in.mp4", pan(2, (19, 37)))
    assert main(["--mode=predict", f"--workdir={pad}", f"--input={video}", f"--output={tmp_path}"]) == 0
    assert (
        np.shape(read_image(tmp_path / "labels/00001.png")) == np.load(tmp_path / "depth/00001.npy").shape == (19, 37)
    )
    assert len(list(VideoFile(tmp_path / "side_by_side.mp4"))) == 2


def test_scoring_what_predict_wrote_agrees_with_eval(pad, tmp_path):
    assert main(["--mode=predict", f"--workdir={pad}", f"--output={tmp_path}"]) == 0
    assert main(["--mode=score", f"--workdir={pad}", f"--input={tmp_path}", f"--output={tmp_path}/a.json"]) == 0
    assert json.loads((tmp_path / "a.json").read_text())["miou"] == pytest.approx(read_rows(pad)[-1]["eval/miou"])
