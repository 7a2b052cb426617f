"""What release 0.1 wrote still opens. `reference/README.md` describes the files."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.config import migrations
from jaxtrain.config.loading import flatten, shipped_configs
from jaxtrain.data.images import read_frame
from jaxtrain.engine.build import unresolved_task
from jaxtrain.recipes.vos.data.datasets import held_out_set, training_sets
from jaxtrain.storage.run_folder import RunFolder
from tests import toy
from tests.support import ROOT, read_rows

RELEASED = ROOT / "tests/reference/format-1"
FIRST_COMMAND = ["--config=vos:smoke", "--config.data.root=videos", "--config.precision=fp32", "--config.log_every=1"]


@pytest.fixture
def vos(tmp_path, monkeypatch):
    """A copy of the released VOS files, as the working directory."""
    monkeypatch.chdir(folder := shutil.copytree(RELEASED / "vos", tmp_path / "vos"))
    return folder


def saved_config(recipe):
    return json.loads((RELEASED / "configs" / f"{recipe}.json").read_text())["config"]


@pytest.mark.parametrize("recipe", shipped_configs())
def test_every_newer_key_is_listed_with_the_value_that_keeps_the_old_behaviour(recipe):
    old, today = flatten(saved_config(recipe)), flatten(jaxtrain.load_config(f"{recipe}:smoke"))
    added = migrations.ADDED_KEYS[""] | migrations.ADDED_KEYS.get(recipe, {})
    assert today.keys() - old.keys() == added.keys()
    config = migrations.migrate_config(saved_config(recipe))
    assert flatten(config) == old | added
    assert unresolved_task(config).objectives


def test_a_key_that_someone_adds_to_a_shipped_config_takes_its_default():
    saved = saved_config("vos")
    del saved["test"]["flip"], saved["model"]["dropout"], saved["optimizer"]["groups"]["no_decay"]
    config = migrations.migrate_config(saved)
    assert (config.test.flip, config.model.dropout.path) == (False, 0.1)
    assert list(config.optimizer.groups) == ["encoder"]


@pytest.mark.xdist_group("vos:smoke")
@pytest.mark.parametrize("flags", [[], FIRST_COMMAND], ids=["by its folder", "by its first command"])
def test_a_vos_run_resumes_as_the_release_did(vos, flags):
    for stop_at in (11, 12):
        assert main([*flags, "--workdir=run", f"--config.stop_at={stop_at}", "--config.picture_every=-1"]) == 0
    expected = [json.loads(line) for line in (vos / "continued.jsonl").read_text().splitlines()]
    losses = [[row["train/loss"] for row in rows] for rows in (read_rows(vos / "run"), expected)]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert RunFolder(vos / "run").read_summary()["on_training_data"]


@pytest.mark.xdist_group("vos:smoke")
@pytest.mark.parametrize("flags", [["--workdir=run"], [*FIRST_COMMAND, "--weights=model.safetensors"]])
def test_a_vos_run_and_its_export_score_as_in_the_release(vos, flags):
    assert main(["--mode=eval", *flags, "--output=scores.json"]) == 0
    scores = json.loads((vos / "scores.json").read_text())
    assert scores["J&F"] == pytest.approx(RunFolder(vos / "run").read_summary()["value"], abs=2e-3)
    assert scores["on_training_data"]


@pytest.mark.xdist_group("vos:smoke")
@pytest.mark.parametrize("arguments", [["run"], ["model.safetensors", "vos:smoke"]])
def test_the_tracker_gives_the_releases_masks(vos, arguments):
    tracker, first = jaxtrain.Tracker.load(*arguments), np.asarray(Image.open("videos/masks/a/00000.png"))
    for time in range(4):
        labels = tracker.track(read_frame(vos / f"videos/frames/a/{time:05d}.jpg"), None if time else first)
        assert (labels == np.asarray(Image.open(f"predicted/{time:05d}.png"))).mean() > 0.995


def test_packed_videos_open_and_are_divided_like_their_folders(vos):
    packed, folders = (jaxtrain.load_config("vos:smoke", {"data.root": root}).data for root in ("packed", "videos"))
    for videos in (lambda data: training_sets(data)[0].videos, lambda data: held_out_set(data).videos):
        np.testing.assert_equal(
            *([(x.name, x.frame(1), x.mask(1)) for x in videos(data)] for data in (packed, folders))
        )


def test_a_run_without_a_checkpoint_or_a_record_of_its_weights_does_not_start_over(vos, capsys):
    shutil.rmtree(vos / "run/checkpoints")
    assert main(["--workdir=run"]) == 2
    assert "too old to say which weights" in capsys.readouterr().err


def test_a_run_without_a_fingerprint_still_refuses_other_data(vos, capsys):
    shutil.copytree("videos", "others", ignore=shutil.ignore_patterns("d"))
    assert main(["--workdir=run", "--config.data.root=others"]) == 2
    assert "holds other data" in capsys.readouterr().err


def test_a_run_of_a_users_own_task_resumes_once_its_code_is_allowed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    run = shutil.copytree(RELEASED / "toy", tmp_path / "run")
    saved = json.loads((run / "summary.json").read_text())
    assert main([f"--workdir={run}"]) == 2
    for flag in ("--allow_code", f"--weights={run}/export.safetensors"):
        assert main(["--mode=eval", f"--output={tmp_path}/scores.json", f"--workdir={run}", flag]) == 0
        assert json.loads((tmp_path / "scores.json").read_text())["error"] == pytest.approx(saved["value"])
    assert main([f"--workdir={run}", "--config.stop_at=0"]) == 0
    assert [row["step"] for row in read_rows(run)] == [4, 8, 10, 12, 16, 20]
    assert read_rows(run)[-1]["eval/error"] == pytest.approx(0.0271103, rel=1e-3)


def test_a_mirror_without_an_owner_loses_nothing_to_a_copy_and_is_refused_to_a_new_run(tmp_path):
    copy, mirror = (shutil.copytree(RELEASED / "toy", tmp_path / name) for name in ("copy", "mirror"))
    flags = [f"--config={toy.__file__}", f"--config.checkpoint.mirror={mirror}", "--config.checkpoint.keep=1"]
    assert main([*flags, f"--workdir={tmp_path}/new"]) == 2
    (copy / "summary.json").write_text("")
    assert main([*flags, f"--workdir={copy}"]) == 0
    assert jaxtrain.saved_checkpoints(mirror) == [10, 20]
