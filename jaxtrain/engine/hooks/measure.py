"""Turning the steps' metrics, their time and their memory into the scalars of a report."""

import math
import resource
import sys
import time
from typing import Any

import jax
import numpy as np
from clu.metrics import Average

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.step import Metrics


def peak_memory_gb() -> float:
    """The accelerator's peak, or on a CPU the process's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


class Measure(Hook):
    """Reports every `log_every` steps, and whenever an earlier hook has something to report."""

    def __init__(self) -> None:
        self._pending: list[Metrics] = []  # Still on the device.
        self._means: dict[str, Average] = {}
        self._latest: dict[str, float] = {}

    def start(self, run: Run) -> None:
        self._mark = self._now(run)

    def after_step(self, run: Run) -> None:
        self._pending.append(run.metrics)
        if not (run.scalars or run.due(run.config.log_every)):
            return
        self._collect()
        means = {name: mean.compute() if mean.count else math.nan for name, mean in self._means.items()}
        run.scalars |= {f"train/{name}": value for name, value in (means | self._latest).items()}
        self._means, self._latest = {}, {}

        previous, self._mark = self._mark, self._now(run)
        steps, seconds, waited = (self._mark - previous).tolist()
        run.scalars |= {"time/step_s": seconds / steps, "time/data_wait_s": waited / steps}
        run.scalars["time/examples_per_s"] = run.config.batch_size * steps / seconds
        run.scalars["memory/peak_gb"] = peak_memory_gb()
        if run.rollbacks:
            run.scalars["train/rollbacks"] = len(run.rollbacks)

    def state(self) -> Any:
        self._collect()
        return {name: [mean.total, mean.count] for name, mean in self._means.items()}

    def restore(self, state: Any) -> None:
        self._pending, self._means = [], {name: Average(*sums) for name, sums in state.items()}

    def _collect(self) -> None:
        """Sums as Python numbers. What is not finite, as in a skipped step, stays out of the means."""
        for metrics in jax.tree.map(lambda x: x.item(), jax.device_get(self._pending)):
            for name, value in metrics.items():
                if not isinstance(value, Average):
                    self._latest[name] = value
                    continue
                parts = [self._means.get(name, Average(0.0, 0)), *([value] if math.isfinite(value.total) else [])]
                self._means[name] = jax.tree.map(lambda *sums: sum(sums), *parts)
        self._pending = []

    @staticmethod
    def _now(run: Run) -> np.ndarray:
        return np.array([run.step, time.perf_counter() - run.aside_s, run.data_wait_s])
