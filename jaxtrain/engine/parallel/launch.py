"""Finding and joining the other processes of a job."""

import os
from importlib.util import find_spec
from pathlib import Path

import jax

from jaxtrain.engine.parallel import multihost
from jaxtrain.errors import UsageError

_HEARTBEAT_TIMEOUT_S = 15
_SHUTDOWN_TIMEOUT_S = 24 * 3600  # The others wait at their exit while the first process saves, uploads or predicts.
# Each launcher's variables for the number of processes, this one's id, and its id on its machine. SLURM's count is the
# one that only `srun` sets, so that a plain command inside a batch script waits for nobody.
_LAUNCHERS = {
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}


def _on_a_tpu_pod() -> bool:
    """Whether this may be one of several TPU hosts, judged without asking the cloud."""
    if "TPU_WORKER_HOSTNAMES" in os.environ:
        return "," in os.environ["TPU_WORKER_HOSTNAMES"]
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    return bool(chips and find_spec("libtpu")) and "TPU_SKIP_MDS_QUERY" not in os.environ


def connection(coordinator: str | None, count: int | None, index: int | None) -> dict | None:
    """The arguments of `jax.distributed.initialize`, from the flags or else the launcher. None for a lone process."""
    if count == 1:
        return None
    arguments: dict = {"coordinator_address": coordinator, "cluster_detection_method": "deactivate"}
    if coordinator and not coordinator.rpartition(":")[2].isdecimal():
        raise UsageError(f"--coordinator={coordinator} must be HOST:PORT.")
    if coordinator and coordinator.startswith(("127.", "localhost:")):
        arguments["coordinator_bind_address"] = coordinator  # JAX would listen on every interface.
    if coordinator and count is not None and index is not None:
        if not 0 <= index < count:
            raise UsageError(f"--process_id={index} must be from 0 to {count - 1} with --num_processes={count}.")
        return arguments | {"num_processes": count, "process_id": index}

    launcher = next((name for name, (size, *_) in _LAUNCHERS.items() if int(os.environ.get(size, 1)) > 1), None)
    if count is not None or index is not None or (coordinator and not launcher):
        raise UsageError("To join other processes, pass all of --coordinator, --num_processes and --process_id.")
    if launcher:
        count, index, local = (int(os.environ[name]) for name in _LAUNCHERS[launcher])
        arguments |= {} if coordinator else {"cluster_detection_method": launcher}
        if "JAX_LOCAL_DEVICE_IDS" not in os.environ:
            arguments["local_device_ids"] = [local]
        return arguments | {"num_processes": count, "process_id": index}
    return {} if _on_a_tpu_pod() else None


def join(coordinator: str | None, count: int | None, index: int | None, *, training: bool) -> None:
    """Call it before JAX first touches a device. A lone process contacts nothing."""
    if (arguments := connection(coordinator, count, index)) is None:
        return
    jax.config.update("jax_enable_preemption_service", training)  # It swallows SIGTERM, which only training answers.
    try:
        jax.distributed.initialize(
            **arguments, heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_S, shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_S
        )
    except ValueError as error:
        raise UsageError(f"Cannot find the other processes ({error}). Pass --coordinator=HOST:PORT.") from error
    multihost.gather(None)  # CPUs connect at their first exchange, which all must reach within 30 seconds.
