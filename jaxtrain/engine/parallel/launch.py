"""Starting a distributed job: finding the other processes from the flags or the launcher, and joining them."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jax

from jaxtrain.engine.parallel import multihost
from jaxtrain.errors import UsageError

_HEARTBEAT_TIMEOUT_S = 15
_SHUTDOWN_TIMEOUT_S = 24 * 3600  # The others wait at their exit while the first process saves, uploads or predicts.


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
        if not coordinator:
            arguments["cluster_detection_method"] = launcher
        if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            arguments["local_device_ids"] = [local_rank]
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
    multihost.gather(None)  # CPUs connect at their first exchange, which all must reach within 30 seconds.
