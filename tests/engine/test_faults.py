"""Real processes, killed and robbed at random. JAXTRAIN_FAULTS=100 makes a long test of it."""

import signal

import pytest

from tests import toy
from tests.faults import LOCAL_KINDS, assert_faults_change_nothing
from tests.support import start, wait_until

pytestmark = pytest.mark.slow


def test_no_fault_changes_what_is_learned_or_logged(tmp_path):
    assert_faults_change_nothing(tmp_path / "run", LOCAL_KINDS, tmp_path)


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import dataclasses, hashlib, pathlib\n"
        "from tests import toy\n"
        "def stuck(step):\n"
        f"    pathlib.Path({str(tmp_path / 'stuck')!r}).touch()\n"
        "    hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)  # Like a compilation, it runs no signal handler.\n"
        "def make_task(config): return dataclasses.replace(toy.make_task(config), phase=stuck)\n"
    )
    process = start(
        f"--config={toy.__file__}", f"--workdir={tmp_path}/run", f"--config.task={tmp_path}/stuck.py:make_task"
    )
    wait_until((tmp_path / "stuck").exists, process)
    process.send_signal(signal.SIGINT)
    next(line for line in process.stderr if "Ctrl-C again" in line)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
