"""The VOS run that each launcher must reproduce. Its `extend` holds it up where a test wants to strike."""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from jaxtrain.storage import checkpoint_manager
from jaxtrain.storage.checkpoint import read_checkpoint
from tests.support import learned, read_rows

STEPS = 12
SETTINGS = {"steps": STEPS, "log_every": 1, "checkpoint.every": 4, "picture_every": -1, "data.generated.test": 2}
FLAGS = ["--config=vos:smoke", "--config.extend=tests.cluster.job:extend"]
FLAGS += [f"--config.{key}={value}" for key, value in SETTINGS.items()]


def _wait_at(place):
    """If the folder `GATES` has a file of that name, writes the pid into it and waits until it is deleted."""
    gate = Path(os.environ.get("GATES", "/nowhere"), place)
    if gate.exists():
        gate.write_text(str(os.getpid()))
    while gate.exists():
        time.sleep(0.05)


class _Gates(jaxtrain.Hook):
    def start(self, run):
        self._write = write = checkpoint_manager.write_checkpoint

        def write_and_wait(path, *content):
            write(path, *content)
            _wait_at(f"save{path.name}")

        checkpoint_manager.write_checkpoint = write_and_wait

    def after_step(self, run):
        _wait_at(f"step{run.step}")

    def close(self):
        checkpoint_manager.write_checkpoint = self._write


def extend(task, config):
    return replace(task, hooks=lambda: [_Gates(), *task.hooks()])


def assert_matches(run, alone):
    for row, expected in zip(learned(read_rows(run)), learned(read_rows(alone)), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)
    arrays, expected = (read_checkpoint(folder / f"checkpoints/{STEPS}").arrays for folder in (run, alone))
    for name in expected:
        np.testing.assert_allclose(arrays[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)
