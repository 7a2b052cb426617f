"""Noticing a run of skipped steps."""

import math

from jaxtrain.engine.loop import Hook, Run


class Diverging(Exception):
    """An objective skipped every step from `first_step` to the current one."""

    def __init__(self, objective: str, first_step: int):
        super().__init__(objective, first_step)
        self.objective, self.first_step = objective, first_step


class WatchDivergence(Hook):
    """Raises at the step that completes `divergence.patience` skips in a row.

    Looking waits for the device, so it looks only at the earliest step at which that could have happened.
    """

    def start(self, run: Run) -> None:
        self._next_look = run.step + 1

    def after_step(self, run: Run) -> None:
        patience = run.config.divergence.patience
        if not patience or (run.step < self._next_look and not run.finished):
            return
        streak, name = max((int(own.skipped_in_a_row), name) for name, own in run.state.objectives.items())
        losses = (value for key, value in run.metrics.items() if key in ("loss", f"{name}/loss"))
        # A short run that never learned is no success, unless fp16 is only searching for its loss scale.
        never_learned = run.finished and streak == run.step and not math.isfinite(next(losses).total)
        if streak >= patience or never_learned:
            raise Diverging(name, run.step - streak + 1)
        self._next_look = run.step + patience - streak
