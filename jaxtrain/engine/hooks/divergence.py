"""Detecting divergence: a streak of updates that were skipped because they were not finite."""

import logging
import math
from dataclasses import dataclass
from typing import Self

from ml_collections import ConfigDict

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.step.precision import resolve_precision
from jaxtrain.engine.step.train_step import metric_prefix
from jaxtrain.errors import Failure

log = logging.getLogger(__name__)


class Diverging(Exception):
    """An objective skipped every update from `first_step` to the current one. The trainer answers with a rollback."""

    def __init__(self, objective: str, first_step: int):
        super().__init__(objective, first_step)
        self.objective = objective
        self.first_step = first_step


@dataclass(frozen=True)
class DivergenceSettings:
    """What `WatchDivergence` needs from the config."""

    patience: int
    log_every: int
    is_fp16: bool
    loss_scale_floor: float

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        is_fp16 = resolve_precision(config.precision) == "fp16"
        return cls(config.divergence.patience, config.log_every, is_fp16, config.loss_scale.floor)


class WatchDivergence(Hook):
    """Raises `Diverging` at the step that completes `divergence.patience` skipped updates in a row.

    Reading the count waits for the device, so it is read only at the earliest step at which that could have happened.
    """

    def __init__(self, settings: DivergenceSettings):
        self._settings = settings

    def start(self, run: Run) -> None:
        self._next_check = run.step + 1
        self._reported_skips = _count_skipped_updates(run)

    def after_step(self, run: Run) -> None:
        if self._settings.patience and (run.step >= self._next_check or run.finished):
            self._check_streak(run)
        if not run.due(self._settings.log_every):
            return
        if self._settings.is_fp16:  # Dynamic loss scaling skips an update now and then, which needs no warning.
            self._check_loss_scale(run)
        else:
            self._warn_of_new_skips(run)

    def _check_streak(self, run: Run) -> None:
        patience = self._settings.patience
        streak, name = max((int(state.skipped_in_a_row), name) for name, state in run.state.objectives.items())
        objectives = run.task.objectives
        objective = objectives[name]
        loss = run.metrics[metric_prefix(objectives, name) + "loss"]
        attempts_before_streak = objective.attempts(run.step) - streak
        # A run shorter than the patience fails too if it never learned. A finite loss means that fp16 was only
        # searching for its loss scale.
        never_learned = run.finished and not attempts_before_streak and not math.isfinite(loss.total)
        if streak >= patience or never_learned:
            raise Diverging(name, first_step=attempts_before_streak // objective.repeats * objective.every + 1)
        most_updates_per_step = max(other.repeats for other in objectives.values())
        self._next_check = run.step + math.ceil((patience - streak) / most_updates_per_step)

    def _check_loss_scale(self, run: Run) -> None:
        floor = self._settings.loss_scale_floor
        if not floor:
            return
        scale = min(float(state.loss_scale.value) for state in run.state.objectives.values())
        if scale < floor:
            raise Failure(
                f"At step {run.step} the loss scale is {scale:g}, below loss_scale.floor={floor:g}: the gradients "
                "overflow in fp16. Lower optimizer.lr or raise the precision."
            )

    def _warn_of_new_skips(self, run: Run) -> None:
        skipped = _count_skipped_updates(run)
        if skipped > self._reported_skips:
            log.warning("By step %d, %d updates were not finite and were skipped. See debug_every.", run.step, skipped)
            self._reported_skips = skipped


def _count_skipped_updates(run: Run) -> int:
    attempted = sum(objective.attempts(run.step) for objective in run.task.objectives.values())
    applied = sum(int(state.updates) for state in run.state.objectives.values())
    return attempted - applied
