"""The documented commands under real Open MPI and SLURM, with a small model in place of the published one."""

import json
import os
import re
import shlex
import signal
import sys

import pytest

from jaxtrain.storage.checkpoint_manager import saved_steps
from tests.cluster import job
from tests.cluster.hosts import TOOLS, documented, eventually, require_program

pytestmark = pytest.mark.cluster
_SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=10
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node0 CPUs=64 Gres=gpu:4
PartitionName=all Nodes=node0 Default=YES MaxTime=INFINITE State=UP
"""


def with_small_job(command, workdir):
    small = shlex.join([sys.executable, "main.py", *job.FLAGS, f"--workdir={workdir}"])
    replaced, count = re.subn(r"\S*python main\.py .*", small, command)
    assert count == 1
    return replaced


@pytest.mark.parametrize("mpirun", ["/usr/bin/mpirun", TOOLS / "mpirun"], ids=["Debian's", "conda-forge's"])
def test_open_mpi(alone, network, gates, tmp_path, mpirun):
    run, log = tmp_path / "run", tmp_path / "log"
    _, *arguments = shlex.split(with_small_job(documented("mpirun"), run).replace("node0:8,node1:8", "node0:1,node1:1"))
    command = [require_program(mpirun), "--allow-run-as-root", *arguments]
    shell = dict.fromkeys(("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"), network.remote_shell())

    (gate := gates / "step6").touch()
    launcher = network.start(0, command, log, **shell)
    eventually(lambda: gate.read_text() or launcher.poll() is not None)
    assert launcher.poll() is None, log.read_text()
    os.kill(int(gate.read_text()), signal.SIGTERM)
    gate.unlink()
    assert launcher.wait(200) == 143, log.read_text()
    assert f"saved at step {saved_steps(run / 'checkpoints')[-1]}." in log.read_text()

    assert network.start(0, command, log, **shell).wait(300) == 0, log.read_text()
    assert "in 2 processes" in log.read_text()
    job.assert_matches(run, alone)


@pytest.fixture
def slurm(network, tmp_path):
    """Starts a cluster of one node, where four character devices pass for GPUs. Returns a function to run commands."""
    (tmp_path / "slurm.conf").write_text(_SLURM_CONFIG.format(tmp_path))
    (tmp_path / "gres.conf").write_text(
        "Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/random Flags=nvidia_gpu_env\n"
    )
    (tmp_path / "cgroup.conf").write_text(
        "CgroupPlugin=cgroup/v1\n"
    )  # Nothing uses it, but slurmd fails to detect one.
    (tmp_path / "spool").mkdir()
    (tmp_path / "munge.key").write_bytes(os.urandom(64))
    (tmp_path / "munge.key").chmod(0o600)
    config, log = {"SLURM_CONF": str(tmp_path / "slurm.conf")}, tmp_path / "daemons.log"
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    options = [f"--{option}={tmp_path}/munge.{suffix}" for option, suffix in files.items()]
    network.start(0, [require_program("munged"), "--foreground", "--force", *options], log)
    eventually((tmp_path / "munge.socket").exists, log.read_text, 30)
    for daemon in ("slurmctld", "slurmd"):
        network.start(0, [require_program(daemon), "-D"], log, **config)

    def run(*command):
        return network.run(0, command, **config).strip()

    eventually(lambda: run("sinfo", "--noheader", "--format=%T") == "idle", log.read_text, 60)
    return run


def test_slurm_signals_before_the_time_limit_and_the_requeued_job_finishes(alone, slurm, gates, tmp_path):
    run, log, script = tmp_path / "run", tmp_path / "log", tmp_path / "job.sh"
    script.write_text(with_small_job(documented("#SBATCH"), run))
    (gate := gates / "step6").touch()
    size = ["--nodes=1", "--ntasks-per-node=2", "--gres=gpu:2"]
    number = slurm("sbatch", "--parsable", *size, f"--output={log}", str(script))

    def state():
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%T")

    eventually(lambda: gate.read_text() or state() not in ("PENDING", "RUNNING"))
    assert gate.read_text(), log.read_text()
    slurm("scontrol", "update", f"JobId={number}", "TimeLimit=5")  # This is within the signal's five minutes.
    eventually(lambda: "SIGTERM caught" in log.read_text(), log.read_text, 100)
    slurm("scontrol", "update", f"JobId={number}", "TimeLimit=60")
    gate.unlink()
    eventually(lambda: state() in ("COMPLETED", "FAILED"), log.read_text)
    assert state() == "COMPLETED", log.read_text()
    assert "Restarts=1" in slurm("scontrol", "show", "job", number)
    stopped_at = re.search(r"saved at step (\d+)\.", log.read_text())[1]
    assert f"Resuming from {run}/checkpoints/{stopped_at}." in log.read_text()
    job.assert_matches(run, alone)


def test_each_slurm_task_gets_gpus_that_it_can_see_and_no_other_has(slurm):
    code = (
        "import json, os; from jaxtrain.engine.parallel.launch import distributed_arguments as arguments;"
        "visible = os.environ['CUDA_VISIBLE_DEVICES'].split(',');"
        "print(json.dumps([int(visible[x]) for x in arguments(None, None, None)['local_device_ids']]))"
    )
    for option, expected in {
        "--gpus-per-task=1": [[0], [1]],
        "--gpus-per-task=2": [[0, 1], [2, 3]],
        "--gres=gpu:2": [[0], [1]],
        "--gres=gpu:4": [[0, 1], [2, 3]],
    }.items():
        printed = slurm("srun", "--ntasks=2", option, sys.executable, "-c", code)
        assert sorted(json.loads(line) for line in printed.splitlines() if line.startswith("[")) == expected, option
