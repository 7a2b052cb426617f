"""Means on the host: of the steps' metrics, without waiting for the device until they are needed, and of scores."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import jax
from clu.metrics import Average

from jaxtrain.engine.step.train_step import Metrics
from jaxtrain.engine.task import PerExample


class Means:
    """What is not finite, as in a skipped step, stays out of the means."""

    def __init__(self, state: dict[str, list[float]] | None = None):
        self._pending: list[Metrics] = []  # Still on the device.
        self._means = {name: Average(*sums) for name, sums in (state or {}).items()}
        self._latest: dict[str, float] = {}

    def add(self, metrics: Metrics) -> None:
        self._pending.append({name: x for name, x in metrics.items() if not isinstance(x, PerExample)})

    def take(self) -> dict[str, Any]:
        """Each average's mean and each plain scalar's latest value, since this was last called."""
        self._collect()
        values = {name: mean.compute() if mean.count else math.nan for name, mean in self._means.items()} | self._latest
        self._means, self._latest = {}, {}
        return values

    def state(self) -> dict[str, Any]:
        self._collect()
        return {name: [mean.total, mean.count] for name, mean in self._means.items()}

    def _collect(self) -> None:
        for metrics in jax.tree.map(lambda x: x.item(), jax.device_get(self._pending)):
            for name, value in metrics.items():
                if not isinstance(value, Average):
                    self._latest[name] = value
                    continue
                parts = [self._means.get(name, Average(0.0, 0)), *([value] if math.isfinite(value.total) else [])]
                self._means[name] = jax.tree.map(lambda *sums: sum(sums), *parts)
        self._pending = []


def mean_scores(cases: Sequence[Mapping[str, float]], skip_unknown: bool = False) -> dict[str, float]:
    """Each score's mean over the cases or, with `skip_unknown`, over those where it is not NaN."""
    columns = {name: [case[name] for case in cases] for name in (cases[0] if cases else ())}
    known = {name: [x for x in column if not (skip_unknown and math.isnan(x))] for name, column in columns.items()}
    return {name: fmean(column) if column else math.nan for name, column in known.items()}
