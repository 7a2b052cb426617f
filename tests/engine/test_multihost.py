"""Two real processes on loopback."""

import signal

import jax
import portpicker
import pytest

from jaxtrain.cli import main
from jaxtrain.engine.parallel import launch, multihost
from jaxtrain.errors import UsageError
from jaxtrain.storage.checkpoint_manager import saved_steps
from tests import toy
from tests.support import learned, read_rows, reported_step, start, start_pair, wait_until

pytestmark = pytest.mark.slow

TOY = f"--config={toy.__file__}"
ENDLESS = ["--config.steps=1000000", "--config.checkpoint.every=1000"]


def assert_learned_alike(workdir, expected):
    for row, other in zip(learned(read_rows(workdir)), learned(read_rows(expected)), strict=True):
        assert row == pytest.approx(other, rel=1e-3)


def test_a_slurm_job_under_pmap_resumes_in_one_process_and_learns_the_same(whole, tmp_path):
    port = str(portpicker.pick_unused_port())
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    slurm |= {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}", "JAX_PLATFORMS": "cpu"}
    flags = [TOY, f"--workdir={tmp_path}", "--config.stop_at=12", "--config.eval_every=-1", "--config.parallel=pmap"]
    pair = [start(*flags, **slurm, SLURM_PROCID=str(index), SLURM_LOCALID=str(index)) for index in range(2)]
    first, second = (process.communicate(timeout=200)[1] for process in pair)
    assert [process.returncode for process in pair] == [0, 0], first + second
    assert ("on 4 x cpu in 2 processes" in first, "Training" in second) == (True, False)
    assert main([TOY, f"--workdir={tmp_path}"]) == 0
    assert_learned_alike(tmp_path, whole[0])


@pytest.mark.parametrize(("number", "index"), [(signal.SIGTERM, 1), (signal.SIGINT, 0)])
def test_a_signal_to_one_process_saves_one_step_in_both(tmp_path, number, index):
    assert main([TOY, f"--workdir={tmp_path}", *ENDLESS, "--config.stop_at=4"]) == 0
    pair = start_pair(f"--workdir={tmp_path}", "--config.stop_at=0")
    wait_until(lambda: reported_step(tmp_path) > 4, pair[0])
    pair[index].send_signal(number)
    messages = [process.communicate(timeout=200)[1] for process in pair]
    assert [process.returncode for process in pair] == [128 + number] * 2, messages
    assert all(f"saved at step {saved_steps(tmp_path / 'checkpoints')[-1]}." in message for message in messages)


def test_killing_one_process_ends_the_other(tmp_path):
    pair = start_pair(TOY, f"--workdir={tmp_path}", *ENDLESS)
    wait_until(lambda: reported_step(tmp_path), pair[0])
    pair[1].kill()
    pair[0].communicate(timeout=120)
    assert pair[0].returncode != 0


def test_a_mistake_that_only_the_first_process_can_see_ends_both_with_its_message(whole):
    for process in start_pair(TOY, f"--workdir={whole[0]}", "--config.seed=1"):
        assert "seed is 1 but was 0" in process.communicate(timeout=200)[1]
        assert process.returncode == 2


def test_which_environments_are_a_cluster(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # A batch script, outside `srun`.
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    assert launch.distributed_arguments(None, None, None) is None
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    assert launch.distributed_arguments(None, None, None) == {}
    for name, value in {"SIZE": "8", "RANK": "5", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    arguments = launch.distributed_arguments("first:1234", None, None)
    assert (arguments["num_processes"], arguments["process_id"], arguments["local_device_ids"]) == (8, 5, [1])
    assert launch.distributed_arguments(None, 1, None) is None


def test_open_mpi_5_needs_process_0_on_the_host_of_mpirun(monkeypatch):
    for name, value in {"SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    monkeypatch.setenv("PMIX_NAMESPACE", "prterun-gpu-node-1-4100@1")
    monkeypatch.setenv("PMIX_HOSTNAME", "gpu-node-1.cluster")
    assert launch.distributed_arguments(None, None, None)["coordinator_address"] == "gpu-node-1:61444"
    monkeypatch.setenv("PMIX_HOSTNAME", "gpu-node-2")
    with pytest.raises(UsageError, match="--coordinator=HOST:PORT"):
        launch.distributed_arguments(None, None, None)


def test_gpu_processes_share_no_compilation_cache(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    multihost.avoid_divergent_caches()
    assert jax.config.jax_enable_compilation_cache
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    multihost.avoid_divergent_caches()
    is_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    assert not is_enabled


def test_a_damaged_cache_entry_is_replaced(tmp_path):
    def errors(name):
        cache = {"JAX_COMPILATION_CACHE_DIR": f"{tmp_path}/cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        process = start(TOY, f"--workdir={tmp_path / name}", "--config.stop_at=1", **cache)
        message = process.communicate()[1]
        assert process.returncode == 0, message
        return message.count("Error reading persistent compilation cache")

    assert errors("first") == 0
    largest = max((tmp_path / "cache").glob("*-cache"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert (errors("second"), errors("third")) == (1, 0)
    assert largest.stat().st_size > 100


@pytest.mark.parametrize("flags", [("first", 2, 0), ("first:1", 2, 2), ("first:1", None, None), (None, 2, 0)])
def test_incomplete_flags_are_refused(flags):
    with pytest.raises(UsageError, match="--"):
        launch.distributed_arguments(*flags)
