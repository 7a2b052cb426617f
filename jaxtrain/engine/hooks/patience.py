"""Reacting to a metric that stops improving: reducing the learning rate on a plateau, and early stopping."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.means import RunningMeans
from jaxtrain.engine.optim.transforms import has_rate_factor, rate_factor
from jaxtrain.engine.task import Task
from jaxtrain.errors import UsageError, require_choice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlateauSettings:
    """The config's `plateau` section, with the peak learning rate that `min_lr` is compared with."""

    metric: str
    mode: str
    factor: float
    patience: int
    threshold: float
    relative: bool
    cooldown: int
    min_lr: float
    every: int
    peak_lr: float


@dataclass(frozen=True)
class EarlyStopSettings:
    """The config's `early_stop` section, with its grace period converted to steps."""

    patience: int
    metric: str
    mode: str
    min_delta: float
    cumulative: bool
    in_steps: bool
    grace_steps: int


def _sign_to_minimise(section: str, mode: str, metric: str, task: Task) -> int:
    """Returns 1 for a metric that should fall, and -1 for one that should rise."""
    require_choice(f"{section}.mode", mode, ("auto", "min", "max"))
    if mode != "auto":
        return 1 if mode == "min" else -1
    if task.metric and metric.endswith(f"/{task.metric}"):
        return -1 if task.higher_is_better else 1
    if metric.endswith("loss") or "/loss_" in metric:
        return 1
    raise UsageError(f"{section}.mode=auto cannot tell which way {section}.metric={metric} should go. Say min or max.")


def _look_up_metric(section: str, metric: str, values: Mapping[str, Any]) -> Any:
    require_choice(f"{section}.metric", metric, values)
    return values[metric]


class ReduceOnPlateau(Hook):
    """Reduces the learning rate as PyTorch's ReduceLROnPlateau does. optax's version reduces it one measurement sooner.

    The accumulated factor lives in the optimisers' states, so changing it causes no recompilation.
    """

    def __init__(self, task: Task, settings: PlateauSettings):
        self._settings = settings
        self._sign = _sign_to_minimise("plateau", settings.mode, settings.metric, task)
        self._means = RunningMeans()
        self._best: float | None = None
        self._bad_measurements = 0
        self._cooldown_left = 0

    def start(self, run: Run) -> None:
        if not any(has_rate_factor(state.optimizer) for state in run.state.objectives.values()):
            raise UsageError(
                "plateau.metric cannot act on a task's own optax chain. Name your optimiser in optimizer.name instead."
            )

    def after_step(self, run: Run) -> None:
        metric = self._settings.metric
        is_training_metric = metric.startswith("train/")
        if is_training_metric:
            step_metrics = {f"train/{name}": value for name, value in run.metrics.items()}
            self._means.add({metric: _look_up_metric("plateau", metric, step_metrics)})
        if run.failure or not self._is_measurement_due(run):
            return
        values = self._means.take() if is_training_metric else run.scalars
        self._record(self._sign * _look_up_metric("plateau", metric, values))
        if self._bad_measurements > self._settings.patience:
            self._reduce_learning_rate(run)
            self._cooldown_left = self._settings.cooldown
            self._bad_measurements = 0

    def _is_measurement_due(self, run: Run) -> bool:
        if self._settings.metric.startswith("train/"):
            return run.on_period(self._settings.every)
        if self._settings.metric.startswith("epoch/"):
            return run.ends_epoch
        return run.on_period(run.eval_every)

    def _record(self, value: float) -> None:
        if self._is_improvement(value):
            self._best = value
            self._bad_measurements = 0
        else:
            self._bad_measurements += 1
        if self._cooldown_left:
            self._cooldown_left -= 1
            self._bad_measurements = 0

    def _is_improvement(self, value: float) -> bool:
        if self._best is None:
            return math.isfinite(value)
        margin = self._settings.threshold * (abs(self._best) if self._settings.relative else 1)
        return value < self._best - margin

    def _reduce_learning_rate(self, run: Run) -> None:
        lowest_factor = self._settings.min_lr / self._settings.peak_lr
        objectives = dict(run.state.objectives)
        for name, objective_state in objectives.items():
            if not has_rate_factor(objective_state.optimizer):
                continue
            old_factor: Any = rate_factor(objective_state.optimizer)
            new_factor = np.asarray(max(float(old_factor) * self._settings.factor, lowest_factor), np.float32)
            replicated = jax.make_array_from_process_local_data(old_factor.sharding, new_factor)
            optimizer_state = optax.tree.set(objective_state.optimizer, rate_factor=replicated)
            objectives[name] = objective_state._replace(optimizer=optimizer_state)
        run.state = run.state._replace(objectives=objectives)

    def state(self) -> Any:
        return {
            "best": self._best,
            "bad": self._bad_measurements,
            "cooling": self._cooldown_left,
            "means": self._means.state(),
        }

    def restore(self, state: Any) -> None:
        self._best = state["best"]
        self._bad_measurements = state["bad"]
        self._cooldown_left = state["cooling"]
        self._means = RunningMeans(state["means"])


class StopEarly(Hook):
    """Ends the run after `patience` evaluations in a row without improvement, or at one that is NaN."""

    def __init__(self, task: Task, settings: EarlyStopSettings):
        self._settings = settings
        self._metric = "eval/" + (settings.metric or task.metric).removeprefix("eval/")
        self._sign = _sign_to_minimise("early_stop", settings.mode, self._metric, task)
        self._best: float | None = None
        self._patience_used = 0

    def start(self, run: Run) -> None:
        self._stop_if_out_of_patience(run)  # A run that stopped early stays stopped when it is resumed.

    def after_step(self, run: Run) -> None:
        if run.failure or not run.on_period(run.eval_every):
            return
        settings = self._settings
        value = self._sign * _look_up_metric("early_stop", self._metric, run.scalars)
        if math.isnan(value):
            self._patience_used = settings.patience
        elif self._best is None or value < self._best - settings.min_delta:
            self._best = value
            self._patience_used = 0
        else:
            if not settings.cumulative:
                self._best = min(self._best, value)
            if run.step > settings.grace_steps:
                self._patience_used += run.eval_every if settings.in_steps else 1
        self._stop_if_out_of_patience(run)

    def _stop_if_out_of_patience(self, run: Run) -> None:
        if self._patience_used >= self._settings.patience:
            log.info("Stopped early at step %d: %s no longer improves.", run.step, self._metric)
            run.stop_at = run.step

    def state(self) -> Any:
        return {"best": self._best, "bad": self._patience_used}

    def restore(self, state: Any) -> None:
        self._best = state["best"]
        self._patience_used = state["bad"]
