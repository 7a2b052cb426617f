"""The examples, copied out of the repository."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from tests.support import ROOT, read_rows

JAXTRAIN = Path(sys.executable).with_name("jaxtrain")


@pytest.fixture
def outside(tmp_path):
    return shutil.copytree(ROOT / "examples", tmp_path / "mine")


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def settings(*texts):
    return [f"--config.{text}" for text in texts]


def gain(workdir):
    """By what factor a run's error is below the baseline's."""
    summary = json.loads((workdir / "summary.json").read_text())
    return summary["baseline"] / summary["value"]


def test_they_use_only_the_public_api():
    for path in (ROOT / "examples").glob("*.py"):
        assert set(re.findall(r"jaxtrain\.(\w+)", path.read_text())) <= set(jaxtrain.__all__)


def test_a_new_task(outside):
    run(outside, JAXTRAIN, "--config=new_task.py", "--config.optimizer.sam=0.05")
    assert gain(outside / "runs/new_task_optimizer.sam=0.05") > 5


@pytest.mark.slow
def test_they_pass_mypy():
    run(ROOT, sys.executable, "-m", "mypy", "--allow-untyped-defs", "examples")


def test_an_optimiser_and_a_logger_of_ones_own(outside):
    flags = settings("optimizer.name=own_optimiser.py:signum", "optimizer.lr=0.01", "extend=own_logger.py:extend")
    printed = run(outside, JAXTRAIN, "--config=new_task.py", "--workdir=run", *flags)
    assert gain(outside / "run") > 3
    assert re.fullmatch(r"Step 320, at \d+ examples a second: {'eval/error': 0\.\d+}\n", printed)


def test_a_notebook_and_a_comparison_of_its_runs(outside):
    assert float(run(outside, sys.executable, "notebook.py").split()[-1]) < 0.1
    assert np.load(outside / "predicted/y.npy").shape == (256, 1)
    assert read_rows(outside / "runs/lr0.05")[-1]["train/loss"] < 0.02  # With dropout it is far higher.
    run(outside, JAXTRAIN, "--mode=compare", "--input=runs", "--output=runs.html")
    assert "optimizer.lr" in (outside / "runs.html").read_text()


def test_an_nnx_model(outside):
    run(outside, JAXTRAIN, "--config=nnx_task.py")
    assert gain(outside / "runs/nnx_task") > 5


TRACK = """
import numpy as np, jaxtrain
frame, mask = np.zeros((33, 49, 3), np.uint8), np.zeros((33, 49), np.uint8)
frame[8:24, 8:24], mask[8:24, 8:24] = 200, 7
tracker = jaxtrain.Tracker.load("mine/run")
tracker.track(frame, mask)
print(tracker.track(frame).shape)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--config=own_network.py:smoke", "--config.model.encoder_width=8", "--config.extend=own_loss.py:extend"],
        [
            "--config=vos:smoke",
            "--config.model.family=own_family.py:make_family",
            "--config.data.videos=own_videos.py:videos",
            "--config.optimizer.name=contrib.muon",
        ],
    ],
    ids=["network and loss", "family and videos"],
)
def test_vos_with_parts_of_ones_own_resumes_evaluates_exports_and_tracks(outside, flags):
    brief = settings("stop_at=10", "log_every=5", "picture_every=-1", "export.size=33,49")
    run(outside, JAXTRAIN, *flags, *brief, "--workdir=run")
    elsewhere = outside.parent
    run(elsewhere, JAXTRAIN, "--workdir=mine/run", "--config.stop_at=0")
    first, *_, last = read_rows(outside / "run")
    assert last["step"] == 30
    assert last["train/loss"] < first["train/loss"]
    if "train/loss_flicker" in last:
        assert last["train/loss"] == pytest.approx(last["train/loss_main"] + 0.5 * last["train/loss_flicker"])
        assert last["train/loss_flicker"] > 0
    assert f"J&F {last['eval/J&F']:.4f}" in run(elsewhere, JAXTRAIN, "--mode=eval", "--workdir=mine/run")
    run(elsewhere, JAXTRAIN, "--mode=export", "--workdir=mine/run", "--output=model.safetensors")
    assert (elsewhere / "model.safetensors").stat().st_size > 1000
    assert run(elsewhere, sys.executable, "-c", TRACK) == "(33, 49)\n"


def test_a_loop_of_ones_own(outside):
    assert float(run(outside, sys.executable, "own_loop.py").split()[-1]) < 0.13


@pytest.mark.slow
def test_vos_with_another_term_and_hook_and_with_sam_and_lookahead_by_flags(outside):
    flags = ["optimizer.sam=0.05", "optimizer.lookahead=5", "log_every=5", "eval_every=-1", "picture_every=-1"]
    run(outside, JAXTRAIN, "--config=extend_vos.py:smoke", "--workdir=run", *(f"--config.{flag}" for flag in flags))
    first, *_, last = read_rows(outside / "run")
    assert last["train/loss"] < 0.8 * first["train/loss"]
    assert last["train/drift"] > 0 == last["train/skipped"]
    assert last["data/objects_seen"] > first["data/objects_seen"] > 0
