"""Keeping the devices fed: how many processes load the data, and moving each batch while the one before it trains."""

import logging
import os
import shutil
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax

from jaxtrain import runtime
from jaxtrain.data.ahead import prefetch
from jaxtrain.data.loader import HostBatch, Loader
from jaxtrain.engine.task import Batch
from jaxtrain.errors import UsageError

log = logging.getLogger(__name__)
_SHARED_MEMORY = Path("/dev/shm")
_TRAINER_CORES = 2  # One runs the loop, and one joins and transfers the batches.
_MAX_WORKERS_PER_DEVICE = 8
_WORKER_BYTES = 2**30  # A generous allowance for a worker's imports and buffers.


class FedBatch(NamedTuple):
    on_host: HostBatch
    on_devices: Batch


def feed(batches: Generator[HostBatch], place: Callable[[Batch], Batch]) -> Generator[FedBatch]:
    """Yields the batches, while a thread joins the next one's rows and `place`s it on the devices."""
    # Freeing a large batch takes milliseconds. These references outlast the loop's, which leaves that to the thread.
    recent = deque[FedBatch](maxlen=2)

    def transfer(batch: HostBatch) -> FedBatch:
        recent.append(FedBatch(batch, place(batch.arrays)))
        return recent[-1]

    with closing(batches):
        yield from prefetch(map(transfer, batches))


def automatic_workers() -> int:
    """Returns how many workers this process's share of the host can keep busy, or 0 where threads are the better way.

    On a CPU the step needs the cores. A user's own script may not be safe to import again, as each worker would.
    """
    if jax.default_backend() == "cpu" or not runtime.is_command_line:
        return 0
    neighbours = runtime.processes_on_host()
    all_cores = os.cpu_count() or 1
    allowed_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else all_cores
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    workers = min(
        min(allowed_cores, all_cores // neighbours) - _TRAINER_CORES,
        _MAX_WORKERS_PER_DEVICE * jax.local_device_count(),
        memory // 2 // neighbours // _WORKER_BYTES,
    )
    return workers if workers > 1 else 0


def with_workers(loader: Loader, setting: int) -> Loader:
    """Applies `data.workers`. Workers hand over their rows in `/dev/shm`, and die without a message if it is full."""
    workers = automatic_workers() if setting < 0 else setting
    if not (workers and _SHARED_MEMORY.is_dir()):
        return replace(loader, workers=workers) if workers else loader
    needed = loader.bytes_in_flight(workers, jax.process_count()) * runtime.processes_on_host()
    free = shutil.disk_usage(_SHARED_MEMORY).free
    if needed <= free:
        return replace(loader, workers=workers)
    problem = (
        f"{workers} workers need {needed / 1e6:.0f} MB in {_SHARED_MEMORY}, which has {free / 1e6:.0f} MB free. "
        "Enlarge it, as with `docker run --shm-size=8g`"
    )
    if setting > 0:
        raise UsageError(f"{problem}, or load in threads with --config.data.workers=0.")
    log.warning("%s. Until then the data is loaded in threads, which is slower.", problem)
    return loader
