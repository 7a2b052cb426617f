"""The examples, copied out of the repository."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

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


def test_they_use_only_the_public_api():
    for path in (ROOT / "examples").glob("*.py"):
        assert set(re.findall(r"jaxtrain\.(\w+)", path.read_text())) <= set(jaxtrain.__all__)


def test_a_new_task(outside):
    run(outside, JAXTRAIN, "--config=new_task.py", "--config.optimizer.sam=0.05")
    summary = json.loads((outside / "runs/new_task/summary.json").read_text())
    assert summary["value"] < summary["baseline"] / 5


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
