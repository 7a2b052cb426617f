"""Turning the steps' metrics, their timing and their memory use into scalars to log."""

import logging
import math
import re
import resource
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.means import RunningMeans
from jaxtrain.engine.task import Batch, PerExample

log = logging.getLogger(__name__)
_SMOOTHING = 0.985
_TOLERATED_WAIT_S, _TOLERATED_WAIT_SHARE = 20.0, 0.1


def _host_peak_gb() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def peak_memory_gb() -> float:
    """Returns the accelerator's peak memory use or, on a CPU, the process's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] / 1e9 if stats else _host_peak_gb()


class _Clock(NamedTuple):
    """Counters whose differences between two logs give the throughput."""

    step: int
    training_s: float
    data_wait_s: float


def _read_clock(run: Run) -> _Clock:
    return _Clock(run.step, time.perf_counter() - run.aside_s, run.data_wait_s)


class Measure(Hook):
    """Logs the mean metrics, throughput and memory use every `log_every` steps, and whenever an earlier hook logs."""

    def __init__(self, log_every: int, batch_size: int):
        self._log_every = log_every
        self._batch_size = batch_size
        self._means = RunningMeans()

    def start(self, run: Run) -> None:
        self._last_log = _read_clock(run)

    def after_step(self, run: Run) -> None:
        self._means.add(run.metrics)
        if not (run.scalars or run.due(self._log_every)):
            return
        run.scalars |= {f"train/{name}": value for name, value in self._means.take().items()}

        now = _read_clock(run)  # Taking the means has waited for the device, so the steps are really over.
        steps = now.step - self._last_log.step
        seconds = now.training_s - self._last_log.training_s
        run.scalars |= {
            "time/step_s": seconds / steps,
            "time/data_wait_s": (now.data_wait_s - self._last_log.data_wait_s) / steps,
            "time/examples_per_s": self._batch_size * steps / seconds,
        }
        self._last_log = now

        run.scalars["memory/peak_gb"] = peak_memory_gb()
        run.scalars["memory/host_peak_gb"] = _host_peak_gb()
        run.scalars["memory/free_disk_gb"] = shutil.disk_usage(run.folder.path).free / 1e9
        if run.rollbacks:
            run.scalars["train/rollbacks"] = len(run.rollbacks)

    def state(self) -> Any:
        return self._means.state()

    def restore(self, state: Any) -> None:
        self._means = RunningMeans(state)


class WarnOfDataWait(Hook):
    """Says once that loading holds the devices up. It counts from the first log, when the loader has started."""

    def start(self, run: Run) -> None:
        self._since: _Clock | None = None
        self._has_warned = False

    def after_step(self, run: Run) -> None:
        if self._has_warned or not run.scalars:
            return
        now = _read_clock(run)
        self._since = self._since or now
        waited_s = now.data_wait_s - self._since.data_wait_s
        elapsed_s = now.training_s - self._since.training_s
        if waited_s > max(_TOLERATED_WAIT_S, _TOLERATED_WAIT_SHARE * elapsed_s):
            self._has_warned = True
            log.warning(
                "The devices wait for data %.0f%% of the time. Give the job more cores and raise data.workers, or put "
                "the data on a local disk.",
                100 * waited_s / elapsed_s,
            )


class Smooth(Hook):
    """Logs exponential moving averages of the loss and the gradient norm, as `smoothed_loss` and so on."""

    def __init__(self) -> None:
        self._on_device: list[dict] = []
        self._smoothed: dict[str, float] = {}

    def after_step(self, run: Run) -> None:
        names = [name for name in run.metrics if name.rpartition("/")[2] in ("loss", "grad_norm")]
        self._on_device.append({name: run.metrics[name] for name in names})
        if run.scalars:
            self._fetch()
            for name, value in self._smoothed.items():
                run.scalars[re.sub(r"(\w+)$", r"smoothed_\1", f"train/{name}")] = value

    def state(self) -> Any:
        self._fetch()
        return self._smoothed

    def restore(self, state: Any) -> None:
        self._on_device = []
        self._smoothed = dict(state)

    def _fetch(self) -> None:
        for metrics in jax.device_get(self._on_device):
            for name, average in metrics.items():
                value = float(average.total / average.count) if average.count else math.nan
                if math.isfinite(value):
                    self._smoothed[name] = _SMOOTHING * self._smoothed.get(name, value) + (1 - _SMOOTHING) * value
        self._on_device = []


class SummariseEpoch(Hook):
    """Collects an epoch's `PerExample` metrics, and logs the task's scores of them as `epoch/NAME`."""

    def __init__(self, summarise: Callable[[Batch], dict[str, float]]):
        self._summarise = summarise
        self._batches: list[Batch] = []

    def after_step(self, run: Run) -> None:
        per_example = {name: metric.values for name, metric in run.metrics.items() if isinstance(metric, PerExample)}
        self._batches.append(per_example)

    def after_epoch(self, run: Run) -> None:
        run.scalars |= {f"epoch/{name}": value for name, value in self._summarise(self._epoch_so_far()).items()}
        self._batches = []

    def state(self) -> Any:
        return {name: [str(values.dtype), values.tolist()] for name, values in self._epoch_so_far().items()}

    def restore(self, state: Any) -> None:
        self._batches = [{name: np.array(values, dtype) for name, (dtype, values) in state.items()}] if state else []

    def _epoch_so_far(self) -> Batch:
        if not self._batches:
            return {}
        return jax.tree.map(lambda *parts: np.concatenate(parts), *jax.device_get(self._batches))
