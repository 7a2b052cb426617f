"""Turning the steps' metrics, their time and their memory into the scalars of a report."""

import math
import re
import resource
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.means import Means
from jaxtrain.engine.task import Batch, PerExample

_SMOOTHING = 0.985


def _host_peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def peak_memory_gb() -> float:
    """The accelerator's peak, or on a CPU the process's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] / 1e9 if stats else _host_peak_gb()


class Measure(Hook):
    """Reports every `log_every` steps, and whenever an earlier hook has something to report."""

    def __init__(self) -> None:
        self._means = Means()

    def start(self, run: Run) -> None:
        self._mark = self._now(run)

    def after_step(self, run: Run) -> None:
        self._means.add(run.metrics)
        if not (run.scalars or run.due(run.config.log_every)):
            return
        run.scalars |= {f"train/{name}": value for name, value in self._means.take().items()}

        previous, self._mark = self._mark, self._now(run)
        steps, seconds, waited = (self._mark - previous).tolist()
        run.scalars |= {"time/step_s": seconds / steps, "time/data_wait_s": waited / steps}
        run.scalars["time/examples_per_s"] = run.config.batch_size * steps / seconds
        run.scalars |= {"memory/peak_gb": peak_memory_gb(), "memory/host_peak_gb": _host_peak_gb()}
        run.scalars["memory/free_disk_gb"] = shutil.disk_usage(run.folder.path).free / 1e9
        if run.rollbacks:
            run.scalars["train/rollbacks"] = len(run.rollbacks)

    def state(self) -> Any:
        return self._means.state()

    def restore(self, state: Any) -> None:
        self._means = Means(state)

    @staticmethod
    def _now(run: Run) -> np.ndarray:
        return np.array([run.step, time.perf_counter() - run.aside_s, run.data_wait_s])


class Smooth(Hook):
    """Adds moving averages of every step's loss and gradient norm to each report."""

    def __init__(self) -> None:
        self._pending: list[dict] = []
        self._values: dict[str, float] = {}

    def after_step(self, run: Run) -> None:
        smoothed = (name for name in run.metrics if name.rpartition("/")[2] in ("loss", "grad_norm"))
        self._pending.append({name: run.metrics[name] for name in smoothed})
        if run.scalars:
            run.scalars |= {re.sub(r"(\w+)$", r"smoothed_\1", f"train/{name}"): x for name, x in self.state().items()}

    def state(self) -> Any:
        for means in jax.device_get(self._pending):
            for name, mean in means.items():
                if mean.count and math.isfinite(value := float(mean.total / mean.count)):
                    self._values[name] = _SMOOTHING * self._values.get(name, value) + (1 - _SMOOTHING) * value
        self._pending = []
        return self._values

    def restore(self, state: Any) -> None:
        self._pending, self._values = [], dict(state)


class SummariseEpoch(Hook):
    """Keeps an epoch's `PerExample` metrics, and reports what the task makes of all of them as `epoch/NAME`."""

    def __init__(self, summarise: Callable[[Batch], dict[str, float]]):
        self._summarise = summarise
        self._kept: list[Batch] = []

    def after_step(self, run: Run) -> None:
        self._kept.append({name: x.values for name, x in run.metrics.items() if isinstance(x, PerExample)})

    def after_epoch(self, run: Run) -> None:
        run.scalars |= {f"epoch/{name}": value for name, value in self._summarise(self._joined()).items()}
        self._kept = []

    def state(self) -> Any:
        return {name: [str(values.dtype), values.tolist()] for name, values in self._joined().items()}

    def restore(self, state: Any) -> None:
        self._kept = [{name: np.array(values, dtype) for name, (dtype, values) in state.items()}] if state else []

    def _joined(self) -> Batch:
        return jax.tree.map(lambda *x: np.concatenate(x), *jax.device_get(self._kept)) if self._kept else {}
