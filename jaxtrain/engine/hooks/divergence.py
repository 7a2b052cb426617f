"""Noticing a run of skipped steps."""

import logging
import math

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.step.precision import resolve_precision
from jaxtrain.engine.step.train_step import metric_prefix
from jaxtrain.errors import Failure

log = logging.getLogger(__name__)


class Diverging(Exception):
    """An objective skipped every update from `first_step` to the current one."""

    def __init__(self, objective: str, first_step: int):
        super().__init__(objective, first_step)
        self.objective, self.first_step = objective, first_step


def _skipped(run: Run) -> int:
    attempts = sum(objective.attempts(run.step) for objective in run.task.objectives.values())
    return attempts - sum(int(own.updates) for own in run.state.objectives.values())


def _require_floor(run: Run) -> None:
    floor = run.config.loss_scale.floor
    if floor and (scale := min(float(own.loss_scale.value) for own in run.state.objectives.values())) < floor:
        raise Failure(
            f"At step {run.step} the loss scale is {scale:g}, below loss_scale.floor={floor:g}: the gradients overflow "
            "in fp16. Lower optimizer.lr or raise the precision."
        )


class WatchDivergence(Hook):
    """Raises at the step that completes `divergence.patience` skips in a row.

    Looking waits for the device, so it looks only at the earliest step at which that could have happened.
    """

    def start(self, run: Run) -> None:
        self._next_look, self._skipped = run.step + 1, _skipped(run)

    def after_step(self, run: Run) -> None:
        self._look_for_a_streak(run)
        if not run.due(run.config.log_every):
            return
        if resolve_precision(run.config.precision) == "fp16":  # Where skipping a step now and then is normal.
            _require_floor(run)
        elif (skipped := _skipped(run)) > self._skipped:
            log.warning("By step %d, %d updates were not finite and were skipped. See debug_every.", run.step, skipped)
            self._skipped = skipped

    def _look_for_a_streak(self, run: Run) -> None:
        patience = run.config.divergence.patience
        if not patience or (run.step < self._next_look and not run.finished):
            return
        streak, name = max((int(own.skipped_in_a_row), name) for name, own in run.state.objectives.items())
        objectives = run.task.objectives
        objective, loss = objectives[name], run.metrics[metric_prefix(objectives, name) + "loss"]
        before_streak = objective.attempts(run.step) - streak
        # A short run that never learned is no success, unless fp16 is only searching for its loss scale.
        never_learned = run.finished and not before_streak and not math.isfinite(loss.total)
        if streak >= patience or never_learned:
            raise Diverging(name, before_streak // objective.repeats * objective.every + 1)
        self._next_look = run.step + math.ceil((patience - streak) / max(x.repeats for x in objectives.values()))
