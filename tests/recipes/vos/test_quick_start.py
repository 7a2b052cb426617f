"""The quick start's own model and data, through the command line."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.images import write_picture
from jaxtrain.data.masks import write_mask
from jaxtrain.data.playback import Playback
from jaxtrain.data.scenes import Scene
from jaxtrain.data.video_files import VideoFile
from jaxtrain.data.video_writer import VideoWriter
from tests.recipes.vos.layouts import write_youtube
from tests.support import ROOT, read_rows, start_pair

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("quick start")]
SHORT = ["--config=vos", "--config.precision=fp32", "--config.log_every=1", "--config.stop_at=4"]
SHORT += ["--config.checkpoint.every=2", "--config.data.generated.test=2"]
UNWATCHED = ["--config.eval_every=-1", "--config.picture_every=-1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """On two devices, where the tests have a CPU."""
    workdir = tmp_path_factory.mktemp("run")
    assert main([*SHORT, f"--workdir={workdir}"]) == 0
    return workdir


def read_mask(path):
    return np.asarray(Image.open(path))


def curves(workdir):
    return np.array([[row["train/loss"], row["train/grad_norm"]] for row in read_rows(workdir)])


def assert_agrees(run, folder, train):
    """Steps 3 and 4 start from the run's own weights: if rounding switches one ReLU, the norms drift apart by then."""
    assert train([*SHORT, *UNWATCHED, f"--workdir={folder}/early", "--config.stop_at=2"]) == 0
    shutil.copytree(run, folder / "late", ignore=shutil.ignore_patterns("4", "metrics.jsonl"))
    assert train([*SHORT, *UNWATCHED, f"--workdir={folder}/late"]) == 0
    np.testing.assert_allclose([*curves(folder / "early"), *curves(folder / "late")], curves(run), rtol=1e-3)


def test_it_reports_and_draws(run):
    last = read_rows(run)[-1]
    per_frame = {f"train/{name}_frame{time}" for name in ("loss", "iou") for time in range(3)}
    assert per_frame | {"train/objects", "memory/peak_gb", "eval/J&F", "eval/J", "eval/F"} < set(last)
    assert 0 < json.loads((run / "summary.json").read_text())["baseline"] < 0.5
    assert {path.name for path in run.glob("pictures/*/*")} == {
        f"{x}_000004.jpg" for x in ("clip", "scene000", "scene001")
    }


def test_one_device_gives_the_same_losses_and_norms(run, tmp_path):
    command, env = [sys.executable, ROOT / "main.py"], os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    assert_agrees(run, tmp_path, lambda given: subprocess.call([*command, *given], env=env))


def test_two_processes_give_the_same_losses_and_scores(run, tmp_path):
    pair = start_pair(*SHORT, f"--workdir={tmp_path}", "--config.picture_every=-1")
    messages = [process.communicate()[1] for process in pair]
    assert [process.returncode for process in pair] == [0, 0], messages
    np.testing.assert_allclose(curves(tmp_path), curves(run), rtol=1e-3)
    split, whole = (json.loads((folder / "summary.json").read_text()) for folder in (tmp_path, run))
    assert (split["value"], split["baseline"]) == (pytest.approx(whole["value"], abs=1e-3), whole["baseline"])
    assert [path.name for path in tmp_path.glob("pictures/eval/*")] == ["scene000_000004.jpg"]


def test_pmap_with_accumulation_and_rematerialisation_gives_the_same_losses_and_norms(run, tmp_path):
    flags = ["--config.parallel=pmap", "--config.accumulate=2", "--config.model.rematerialise=true"]
    assert_agrees(run, tmp_path, lambda given: main([*given, *flags]))


def test_score_of_the_predictions_equals_eval(run, tmp_path):
    assert main(["--mode=predict", f"--workdir={run}", f"--output={tmp_path}/masks"]) == 0
    assert (
        main(["--mode=score", f"--workdir={run}", f"--input={tmp_path}/masks", f"--output={tmp_path}/score.json"]) == 0
    )
    assert main(["--mode=eval", f"--workdir={run}", f"--output={tmp_path}/eval.json"]) == 0
    scored, evaluated = (json.loads((tmp_path / f"{mode}.json").read_text()) for mode in ("score", "eval"))
    assert scored["per_object"] == evaluated["per_object"]
    assert evaluated["J&F"] == read_rows(run)[-1]["eval/J&F"]
    assert "scene001_2" in scored["per_object"]


@pytest.fixture
def clip(tmp_path):
    scene = Scene([0], (96, 128), (2, 2))
    for time in range(3):
        write_picture(tmp_path / "frames" / f"{time + 9}.jpg", scene.render(time)[0])
    write_mask(tmp_path / "first.png", np.uint8([0, 7, 3])[scene.render(0)[1]])
    return ["--mode=predict", f"--input={tmp_path}/frames", f"--mask={tmp_path}/first.png"]


def test_an_export_predicts_like_its_run_in_the_masks_own_ids(run, tmp_path, clip):
    assert main(["--mode=export", f"--workdir={run}", f"--output={tmp_path}/model.safetensors"]) == 0
    assert main([*clip, f"--workdir={run}", f"--output={tmp_path}/a"]) == 0
    assert main([*clip, *SHORT[:2], f"--weights={tmp_path}/model.safetensors", f"--output={tmp_path}/b"]) == 0
    first, second = ([read_mask(tmp_path / name / f"{time}.png") for time in (9, 10, 11)] for name in "ab")
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first[0], read_mask(tmp_path / "first.png"))
    assert set(np.unique(first)) == {0, 3, 7}
    assert Image.open(tmp_path / "a" / "11.png").mode == "P"


@pytest.mark.parametrize(
    ("labels", "message"), [(np.zeros((96, 128)), "shows no object"), (np.ones((9, 9)), "9x9 pixels")]
)
def test_an_unusable_mask_exits_2(run, tmp_path, clip, capsys, labels, message):
    write_mask(tmp_path / "first.png", labels)
    assert main([*clip, f"--workdir={run}", f"--output={tmp_path}/out"]) == 2
    assert message in capsys.readouterr().err


def test_a_video_file_with_a_folder_of_masks(run, tmp_path):
    scene = Scene([0], (96, 128), (2, 2))
    with VideoWriter(tmp_path / "clip.mp4", Playback()) as writer:
        for time in range(4):
            writer.write(scene.render(time)[0])
    for time in (1, 2):
        write_mask(tmp_path / f"masks/{time}.png", 40 * time * (scene.render(time)[1] == time))
    flags = [f"--input={tmp_path}/clip.mp4", f"--mask={tmp_path}/masks", f"--output={tmp_path}/out"]
    assert main(["--mode=predict", f"--workdir={run}", "--config.predict.backward=false", *flags]) == 0
    masks = [read_mask(tmp_path / f"out/{time:05d}.png") for time in range(4)]
    assert [set(np.unique(mask)) for mask in masks[:2]] == [{0}, {0, 40}]
    assert (masks[2][scene.render(2)[1] == 2] == 80).all()
    assert len(list(VideoFile(tmp_path / "out/overlay.mp4"))) == 4


def test_a_youtube_submission_holds_the_listed_frames(run, tmp_path):
    write_youtube(tmp_path / "YTB")
    flags = [f"--config.data.root={tmp_path}/YTB", "--config.data.youtube.all_frames=true", f"--output={tmp_path}/out"]
    assert main(["--mode=predict", f"--workdir={run}", *flags]) == 0
    with zipfile.ZipFile(tmp_path / "out/submission.zip") as archive:
        files = {file.filename: file.compress_type for file in archive.infolist() if not file.is_dir()}
    assert files == {f"Annotations/v/{time:05d}.png": zipfile.ZIP_DEFLATED for time in (2, 4, 6, 8)}
    assert len(list(tmp_path.glob("out/all_frames/Annotations/v/*.png"))) == 7


@pytest.mark.parametrize("use_prev_prob", [False, True])
def test_the_tracker_streams_in_the_callers_ids_and_compiles_nothing_as_it_fills(run, caplog, use_prev_prob):
    settings = {"test.memory_gap": 1, "test.memory_frames": 4, "test.use_prev_prob": use_prev_prob}
    tracker, scene = jaxtrain.Tracker.load(run, overrides=settings), Scene([0], (96, 128), (3, 3))
    masks = {0: np.array([0, 1000, 5, 0])[scene.render(0)[1]], 5: 9 * (scene.render(5)[1] == 3)}
    for time in range(9):
        with jax.log_compiles(time > 1):
            labels = tracker.track(scene.render(time)[0], masks.get(time))
        assert set(np.unique(labels)) <= {0, *tracker.ids}
    assert tracker.ids == [5, 1000, 9]
    assert "Compiling" not in caplog.text
    with pytest.raises(jaxtrain.UsageError, match="must be RGB uint8"):
        tracker.track(scene.render(0)[0] / 255)


def test_every_training_option_at_once_in_bf16(tmp_path):
    options = {
        **{"precision": "bf16", "steps": 2, "data.crop": 33, "data.enable_prev_frame": True, "model.frozen_bn": False},
        **{
            "train.seq_start_ratio": 0.0,
            "train.use_prev_prob": True,
            "train.memory_gap": 1,
            "model.dropout.path_rises": True,
        },
        **{f"model.dropout.{name}": 0.1 for name in ("input", "identity", "long", "short")},
        **{"optimizer.frozen": ["encoder.bn1.*"], "eval_every": -1, "picture_every": -1},
    }
    state = jaxtrain.train(jaxtrain.load_config("vos", options), tmp_path)
    [row], statistics = read_rows(tmp_path), state.final_variables["batch_stats"]["encoder"]
    assert (row["train/skipped"], "train/loss_frame3" in row) == (0, True)
    assert not statistics["bn1"]["mean"].any()
    assert statistics["layer1.0"]["bn1"]["mean"].all()
