"""Averaging on the host: training metrics over steps, and evaluation scores over cases."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import jax
from clu.metrics import Average

from jaxtrain.engine.step.train_step import Metrics
from jaxtrain.engine.task import PerExample


class RunningMeans:
    """Averages the steps' metrics, and waits for the device only when the result is read.

    Values that are not finite, as in a skipped step, are left out.
    """

    def __init__(self, state: dict[str, list[float]] | None = None):
        self._on_device: list[Metrics] = []
        self._means = {name: Average(total, count) for name, (total, count) in (state or {}).items()}
        self._latest_scalars: dict[str, float] = {}

    def add(self, metrics: Metrics) -> None:
        self._on_device.append({name: metric for name, metric in metrics.items() if not isinstance(metric, PerExample)})

    def take(self) -> dict[str, Any]:
        """Returns each `Average`'s mean and each plain scalar's latest value, and starts again from nothing."""
        self._fetch()
        means = {name: mean.compute() if mean.count else math.nan for name, mean in self._means.items()}
        values = means | self._latest_scalars
        self._means = {}
        self._latest_scalars = {}
        return values

    def state(self) -> dict[str, Any]:
        """Returns the totals and counts as JSON values, which the constructor takes back."""
        self._fetch()
        return {name: [mean.total, mean.count] for name, mean in self._means.items()}

    def _fetch(self) -> None:
        for metrics in jax.tree.map(lambda x: x.item(), jax.device_get(self._on_device)):
            for name, metric in metrics.items():
                if not isinstance(metric, Average):
                    self._latest_scalars[name] = metric
                    continue
                mean = self._means.setdefault(name, Average(0.0, 0))
                if math.isfinite(metric.total):
                    self._means[name] = Average(mean.total + metric.total, mean.count + metric.count)
        self._on_device = []


def mean_scores(cases: Sequence[Mapping[str, float]], skip_unknown: bool = False) -> dict[str, float]:
    """Returns each score's mean over the cases or, with `skip_unknown`, over those in which it is not NaN."""
    if not cases:
        return {}
    means = {}
    for name in cases[0]:
        values = [case[name] for case in cases]
        if skip_unknown:
            values = [value for value in values if not math.isnan(value)]
        means[name] = fmean(values) if values else math.nan
    return means
