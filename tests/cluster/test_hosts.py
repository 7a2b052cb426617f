"""Two hosts that share no folder, not even a compilation cache, and a link that fails."""

import re
import shlex
import sys

import pytest

from jaxtrain.storage.checkpoint_manager import saved_steps
from tests.cluster import job
from tests.cluster.hosts import documented, eventually

pytestmark = pytest.mark.cluster


def test_a_run_outlives_a_cut_link_in_a_step_and_in_a_save(alone, network, gates, tmp_path):
    run, logs = network.home_of(0) / "run", [tmp_path / f"node{index}.log" for index in range(2)]
    joining = re.findall(r"--coordinator=.*", documented("# On 10.0.0.1"))

    def start():
        command = [sys.executable, "main.py", *job.FLAGS, f"--workdir={network.home}/run"]
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{network.home}/cache"}
        return [network.start(index, command + shlex.split(joining[index]), logs[index], **cache) for index in range(2)]

    def printed():
        return "\n".join(log.read_text() for log in logs)

    for place in ("step6", "save8"):
        (gate := gates / place).touch()
        pair = start()
        eventually(lambda: gate.read_text() or pair[0].poll() is not None)  # noqa: B023
        assert gate.read_text(), printed()
        network.cut(1)
        if place == "step6":
            gate.unlink()
        assert all(process.wait(120) for process in pair), printed()
        assert saved_steps(run / "checkpoints") == [4]
        gate.unlink(missing_ok=True)
        network.plug(1)

    assert [process.wait(300) for process in start()] == [0, 0], printed()
    assert logs[0].read_text().count("Resuming from") == 2
    assert not (network.home_of(1) / "run").exists()
    job.assert_matches(run, alone)
