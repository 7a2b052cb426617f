"""Real processes, killed and robbed at random. JAXTRAIN_FAULTS=60 makes a long test of it."""

import os
import random
import signal
import time

import pytest

from jaxtrain.cli import main
from jaxtrain.storage.checkpoint import read_checkpoint
from jaxtrain.storage.checkpoint_manager import saved_steps
from tests import toy
from tests.support import assert_same_bits, learned, read_rows, reported_step, start, wait_until

pytestmark = pytest.mark.slow

FAULTS = int(os.environ.get("JAXTRAIN_FAULTS", 5))
KINDS = ("kill", "kill while saving", "terminate", "truncate", "flip a bit")
SETTINGS = {"steps": 45 * FAULTS, "log_every": 2, "eval_every": 25, "checkpoint.keep": 3}
FLAGS = [f"--config={toy.__file__}", *(f"--config.{key}={value}" for key, value in SETTINGS.items())]


def damage(checkpoints, kind, rng):
    files = sorted(path for path in (checkpoints / str(saved_steps(checkpoints)[-1])).rglob("*") if path.is_file())
    file = rng.choice([path for path in files if path.name != "manifest.json"])
    content = bytearray(file.read_bytes())
    position = rng.randrange(len(content))
    content[position] ^= 1 << rng.randrange(8)
    file.write_bytes(content[:position] if kind == "truncate" else content)


def test_no_fault_changes_what_is_learned_or_logged(tmp_path):
    rng, run, calm = random.Random(0), tmp_path / "run", tmp_path / "calm"
    kinds = [KINDS[number % len(KINDS)] for number in range(FAULTS)]
    rng.shuffle(kinds)
    for kind in kinds:
        goal = reported_step(run) + rng.randrange(16, 26)
        process = start(*FLAGS, f"--workdir={run}")
        wait_until(lambda goal=goal: reported_step(run) >= goal, process)
        if kind == "kill while saving":
            wait_until((run / "checkpoints/.unfinished").exists, process)
        time.sleep(rng.uniform(0, 0.02))
        process.send_signal(signal.SIGTERM if kind == "terminate" else signal.SIGKILL)
        message = process.communicate()[1]
        assert process.returncode == (143 if kind == "terminate" else -signal.SIGKILL), message
        if kind == "terminate":
            assert f"saved at step {saved_steps(run / 'checkpoints')[-1]}." in message
        if kind in ("truncate", "flip a bit"):
            damage(run / "checkpoints", kind, rng)

    assert main([*FLAGS, f"--workdir={run}"]) == main([*FLAGS, f"--workdir={calm}"]) == 0
    assert_same_bits(*(read_checkpoint(folder / f"checkpoints/{SETTINGS['steps']}")[1:] for folder in (run, calm)))
    assert learned(read_rows(run)) == learned(read_rows(calm))
    assert saved_steps(run / "checkpoints") == saved_steps(calm / "checkpoints")
    assert len(list(run.glob("checkpoints/*.damaged*"))) == kinds.count("truncate") + kinds.count("flip a bit")


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import dataclasses, hashlib, pathlib\n"
        "from tests import toy\n"
        "def stuck(step):\n"
        f"    pathlib.Path({str(tmp_path / 'stuck')!r}).touch()\n"
        "    hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)  # Like a compilation, it runs no signal handler.\n"
        "def make_task(config): return dataclasses.replace(toy.make_task(config), phase=stuck)\n"
    )
    process = start(*FLAGS, f"--workdir={tmp_path}/run", f"--config.task={tmp_path}/stuck.py:make_task")
    wait_until((tmp_path / "stuck").exists, process)
    process.send_signal(signal.SIGINT)
    next(line for line in process.stderr if "Ctrl-C again" in line)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
