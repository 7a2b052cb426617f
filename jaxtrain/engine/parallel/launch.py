"""Starting a distributed job: finding the other processes from the flags or the launcher, and joining them."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jax

from jaxtrain import runtime
from jaxtrain.engine.parallel import multihost
from jaxtrain.errors import UsageError

_HEARTBEAT_TIMEOUT_S = 15
_SHUTDOWN_TIMEOUT_S = 24 * 3600  # The others wait at their exit while the first process saves, uploads or predicts.
_PORTS = range(61440, 65536)  # Those that JAX chooses from under a launcher.
_SLURM_GPU_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURMD_TRES_BIND")


class _LauncherVariables(NamedTuple):
    """The names of the environment variables that a launcher sets."""

    world_size: str
    rank: str
    local_rank: str


_LAUNCHERS = {
    "ompi": _LauncherVariables("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # Only `srun` sets SLURM_STEP_NUM_TASKS, so a plain command inside a batch script waits for no other process.
    "slurm": _LauncherVariables("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}


def _detect_launcher() -> str | None:
    """Returns the name of the launcher that started this process as one of several, if any did."""
    for name, variables in _LAUNCHERS.items():
        if int(os.environ.get(variables.world_size, 1)) > 1:
            return name
    return None


def _on_a_tpu_pod() -> bool:
    """Returns whether this may be one of several TPU hosts, without asking the cloud's metadata server."""
    if "TPU_WORKER_HOSTNAMES" in os.environ:
        return "," in os.environ["TPU_WORKER_HOSTNAMES"]
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    return bool(chips and find_spec("libtpu")) and "TPU_SKIP_MDS_QUERY" not in os.environ


def _coordinator_arguments(launcher: str, rank: int) -> dict:
    """JAX finds the coordinator under SLURM and Open MPI 4. Open MPI 5 only names the host and the pid of `mpirun`."""
    if launcher == "slurm" or "OMPI_MCA_orte_hnp_uri" in os.environ:
        return {"cluster_detection_method": launcher}
    mpirun = re.fullmatch(r"(?:prterun|mpirun|mpiexec)-(.+)-(\d+)@\d+", os.environ.get("PMIX_NAMESPACE", ""))
    own_host = os.environ.get("PMIX_HOSTNAME", "")
    if not mpirun or (rank == 0 and own_host.partition(".")[0] != mpirun[1].partition(".")[0]):
        raise UsageError(
            "Open MPI does not say where process 0 runs. Start mpirun on that host, or pass --coordinator=HOST:PORT."
        )
    port = os.environ.get("JAX_COORDINATOR_PORT") or _PORTS[int(mpirun[2]) % len(_PORTS)]
    return {"coordinator_address": f"{mpirun[1]}:{port}"}


def _local_device_ids(launcher: str, local_rank: int) -> list[int]:
    """Returns this process's GPUs, counted among those that it can see."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not listed:
        return [local_rank]
    visible = range(len(listed.split(",")))
    share = len(visible) // runtime.processes_on_host()
    is_bound = any(name in os.environ for name in _SLURM_GPU_BINDINGS)
    sees_a_part = len(visible) < int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if not share or (launcher == "slurm" and (is_bound or sees_a_part)):  # Each process sees only its own.
        return list(visible)
    return list(visible[local_rank * share : (local_rank + 1) * share])


def distributed_arguments(coordinator: str | None, num_processes: int | None, process_id: int | None) -> dict | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a single process.

    They come from the flags if all three are given, and otherwise from the launcher's environment.
    """
    if num_processes == 1:
        return None
    arguments: dict = {"coordinator_address": coordinator, "cluster_detection_method": "deactivate"}
    if coordinator and not coordinator.rpartition(":")[2].isdecimal():
        raise UsageError(f"--coordinator={coordinator} must be HOST:PORT.")
    if coordinator and coordinator.startswith(("127.", "localhost:")):
        arguments["coordinator_bind_address"] = coordinator  # JAX would listen on every interface.
    if coordinator and num_processes is not None and process_id is not None:
        if not 0 <= process_id < num_processes:
            raise UsageError(
                f"--process_id={process_id} must be from 0 to {num_processes - 1} with --num_processes={num_processes}."
            )
        return arguments | {"num_processes": num_processes, "process_id": process_id}

    launcher = _detect_launcher()
    if num_processes is not None or process_id is not None or (coordinator and not launcher):
        raise UsageError("To join other processes, pass all of --coordinator, --num_processes and --process_id.")
    if launcher:
        world_size, rank, local_rank = (int(os.environ[name]) for name in _LAUNCHERS[launcher])
        if not (coordinator or "JAX_COORDINATOR_ADDRESS" in os.environ):
            arguments |= _coordinator_arguments(launcher, rank)
        if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            arguments["local_device_ids"] = _local_device_ids(launcher, local_rank)
        return arguments | {"num_processes": world_size, "process_id": rank}
    return {} if _on_a_tpu_pod() else None


def join(coordinator: str | None, num_processes: int | None, process_id: int | None, *, training: bool) -> None:
    """Connects to the job's other processes, if there are any. Call it before JAX first touches a device."""
    arguments = distributed_arguments(coordinator, num_processes, process_id)
    if arguments is None:
        return
    # The preemption service swallows SIGTERM, and only training asks it whether to stop.
    jax.config.update("jax_enable_preemption_service", training)
    try:
        jax.distributed.initialize(
            **arguments, heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_S, shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_S
        )
    except ValueError as error:
        raise UsageError(f"Cannot find the other processes ({error}). Pass --coordinator=HOST:PORT.") from error
    multihost.avoid_divergent_caches()
    multihost.gather(None)  # CPUs connect at their first exchange, which all must reach within 30 seconds.
