"""Seeded faults on real training processes. They are forked from one that has done the imports, to start quickly."""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time

from jaxtrain.cli import main
from jaxtrain.paths import children
from jaxtrain.storage import lease
from jaxtrain.storage.checkpoint import MANIFEST, read_checkpoint
from jaxtrain.storage.checkpoint_manager import saved_steps
from tests import toy
from tests.support import assert_same_bits, learned, read_rows

FAULTS = int(os.environ.get("JAXTRAIN_FAULTS", 6))
LOCAL_KINDS = ("kill", "kill while saving", "terminate", "truncate", "flip a bit")
RENEW_S = 0.2
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["jaxtrain.modes", "jaxtrain.engine.trainer", "tests.faults", "s3fs"])


def _train(flags, environment):
    os.environ |= environment
    tempfile.tempdir = None
    lease.RENEW_S = RENEW_S
    sys.exit(main(flags))


def fork_trainer(flags, scratch, **environment):
    process = _FORKS.Process(
        target=_train, args=(flags, dict(os.environ, TMPDIR=str(scratch), **environment)), daemon=True
    )
    process.start()
    return process


def wait_for(condition, process):
    """Returns how long it took."""
    started = time.monotonic()
    while not condition():
        assert process.is_alive(), f"the trainer ended with status {process.exitcode}"
        assert time.monotonic() < started + 200
        time.sleep(0.005)
    return time.monotonic() - started


def last_saved(run):
    return max(saved_steps(run / "checkpoints"), default=0)


def _is_saving(checkpoints):
    names = [path.name for path in children(checkpoints)]
    newest = max(filter(str.isdecimal, names), key=int)
    return ".unfinished" in names or not (checkpoints / newest / MANIFEST).exists()


def _damage(checkpoint, kind, rng):
    file = checkpoint / rng.choice(list(json.loads((checkpoint / MANIFEST).read_bytes())["sha256"]))
    content = bytearray(file.read_bytes())
    position = rng.randrange(len(content))
    content[position] ^= 1 << rng.randrange(8)
    file.write_bytes(bytes(content[:position] if kind == "truncate" else content))


def assert_faults_change_nothing(run, kinds, scratch, outage=None, **environment):
    """`outage(seconds)` makes the storage unreachable for the trainer, which gets the `environment`."""
    rng, calm, steps = random.Random(0), scratch / "calm", 30 * FAULTS + 20
    settings = {"steps": steps, "log_every": 2, "eval_every": 25, "checkpoint.keep": 3}
    flags = [f"--config={toy.__file__}", *(f"--config.{key}={value}" for key, value in settings.items())]
    faults = [kinds[number % len(kinds)] for number in range(FAULTS)]
    rng.shuffle(faults)
    for kind in faults:
        before = last_saved(run)
        process = fork_trainer([*flags, f"--workdir={run}"], scratch, **environment)
        wait_for(lambda before=before: last_saved(run) > before, process)
        save_s = wait_for(lambda before=before: last_saved(run) > before + 5, process)
        if kind == "kill while saving":
            wait_for(lambda: _is_saving(run / "checkpoints"), process)
        else:
            time.sleep(rng.uniform(0, save_s))
        if kind == "outage":
            outage(rng.uniform(1, 5) * RENEW_S)
            time.sleep(rng.uniform(0, save_s))
        os.kill(process.pid, signal.SIGTERM if kind == "terminate" else signal.SIGKILL)
        process.join()
        assert process.exitcode == (143 if kind == "terminate" else -signal.SIGKILL)
        if kind == "terminate":
            assert read_rows(run)[-1]["step"] <= last_saved(run)
        if kind in ("truncate", "flip a bit"):
            time.sleep(0.05)  # A server may still be storing the trainer's last request.
            _damage(run / "checkpoints" / str(last_saved(run)), kind, rng)

    for folder in (run, calm):
        process = fork_trainer([*flags, f"--workdir={folder}"], scratch, **environment)
        process.join()
        assert process.exitcode == 0
    assert_same_bits(*(read_checkpoint(folder / f"checkpoints/{steps}")[1:] for folder in (run, calm)))
    assert learned(read_rows(run)) == learned(read_rows(calm))
    assert saved_steps(run / "checkpoints") == saved_steps(calm / "checkpoints")
    damaged = [path for path in children(run / "checkpoints") if ".damaged" in path.name]
    assert len(damaged) == faults.count("truncate") + faults.count("flip a bit")
