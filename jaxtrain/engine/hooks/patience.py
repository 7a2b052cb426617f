"""Acting when a metric stops improving: a lower rate, or an early end."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.means import Means
from jaxtrain.engine.optim.transforms import rate_factor
from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError, require_choice

log = logging.getLogger(__name__)


def _sign(section: str, mode: str, metric: str, task: Task) -> int:
    """What turns the metric into one that should fall."""
    require_choice(f"{section}.mode", mode, ("auto", "min", "max"))
    if mode != "auto":
        return 1 if mode == "min" else -1
    if task.metric and metric.endswith(f"/{task.metric}"):
        return -1 if task.higher_is_better else 1
    if metric.endswith("loss") or "/loss_" in metric:
        return 1
    raise UsageError(f"{section}.mode=auto cannot tell which way {section}.metric={metric} should go. Say min or max.")


def _look_up(section: str, metric: str, values: Mapping[str, float]) -> float:
    require_choice(f"{section}.metric", metric, values)
    return values[metric]


class ReduceOnPlateau(Hook):
    """PyTorch's rule; optax's cuts one value earlier. The factor itself is in the optimisers' states."""

    _best: float | None = None
    _bad = 0
    _cooling = 0

    def __init__(self, task: Task, config: ConfigDict):
        self._settings, self._lr = config.plateau, config.optimizer.lr
        self._sign = _sign("plateau", config.plateau.mode, config.plateau.metric, task)
        self._means = Means()

    def after_step(self, run: Run) -> None:
        metric = self._settings.metric
        if metric.startswith("train/"):
            _look_up("plateau", metric, {f"train/{name}": 0 for name in run.metrics})
            self._means.add({metric: run.metrics[metric.removeprefix("train/")]})
            due, values = run.on_period(self._settings.every), self._means.take
        else:
            due = run.ends_epoch if metric.startswith("epoch/") else run.on_period(run.eval_every)
            values = run.scalars.copy
        if due and not run.failure and self._has_stalled(self._sign * _look_up("plateau", metric, values())):
            self._lower_the_rate(run)

    def _has_stalled(self, value: float) -> bool:
        settings, best = self._settings, self._best
        if best is None:
            better = math.isfinite(value)
        else:
            better = value < best - settings.threshold * (abs(best) if settings.relative else 1)
        self._best, self._bad = (value, 0) if better else (best, self._bad + 1)
        if self._cooling:
            self._cooling, self._bad = self._cooling - 1, 0
        if stalled := self._bad > settings.patience:
            self._cooling, self._bad = settings.cooldown, 0
        return stalled

    def _lower_the_rate(self, run: Run) -> None:
        objectives = dict(run.state.objectives)
        for name, own in objectives.items():
            if isinstance(old := rate_factor(own.optimizer), jax.Array):
                factor = np.float32(max(float(old) * self._settings.factor, self._settings.min_lr / self._lr))
                placed = jax.make_array_from_process_local_data(old.sharding, np.asarray(factor))
                objectives[name] = own._replace(optimizer=optax.tree.set(own.optimizer, rate_factor=placed))
        run.state = run.state._replace(objectives=objectives)

    def state(self) -> Any:
        return {"best": self._best, "bad": self._bad, "cooling": self._cooling, "means": self._means.state()}

    def restore(self, state: Any) -> None:
        self._best, self._bad, self._cooling = state["best"], state["bad"], state["cooling"]
        self._means = Means(state["means"])


class StopEarly(Hook):
    """Ends the run after `patience` evaluations in a row without improvement, or at one that is NaN."""

    _best: float | None = None
    _bad = 0

    def __init__(self, task: Task, config: ConfigDict):
        self._settings = config.early_stop
        self._metric = "eval/" + (self._settings.metric or task.metric).removeprefix("eval/")
        self._sign = _sign("early_stop", self._settings.mode, self._metric, task)

    def start(self, run: Run) -> None:
        if self._bad >= self._settings.patience:
            log.info("Stopped early at step %d: %s no longer improves.", run.step, self._metric)
            run.stop_at = run.step

    def after_step(self, run: Run) -> None:
        if run.failure or not run.on_period(run.eval_every):
            return
        value = self._sign * _look_up("early_stop", self._metric, run.scalars)
        if math.isnan(value):
            self._bad = self._settings.patience
        elif self._best is None or value < self._best - self._settings.min_delta:
            self._best, self._bad = value, 0
        else:
            self._best = self._best if self._settings.cumulative else min(self._best, value)
            counts = run.step > self._settings.grace * run.config.eval_every
            self._bad += counts * (run.eval_every if self._settings.in_steps else 1)
        self.start(run)

    def state(self) -> Any:
        return {"best": self._best, "bad": self._bad}

    def restore(self, state: Any) -> None:
        self._best, self._bad = state["best"], state["bad"]
