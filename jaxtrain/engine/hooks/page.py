"""Keeping `report.html` fresh."""

import logging
import time

from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.reports.html import write_page
from jaxtrain.storage.checkpoint_manager import saved_steps
from jaxtrain.storage.workspace import Workspace

log = logging.getLogger(__name__)
_FIRST_AFTER_S, _LEAST_PERIOD_S = 30.0, 120.0
_PAUSE_FACTOR = 100  # A page that is slow to write comes less often, so that it costs at most 1% of a run.


class WritePage(Hook):
    """Comes before `Save`, so that it closes after the last checkpoint is whole."""

    def __init__(self, space: Workspace):
        self._space = space

    def start(self, run: Run) -> None:
        self._run, self._due = run, time.monotonic() + _FIRST_AFTER_S

    def after_step(self, run: Run) -> None:
        if run.scalars and time.monotonic() >= self._due and not (run.finished or run.failure):
            with run.aside():
                started = time.monotonic()
                self._write("Training", last=False)
            self._due = started + max(_LEAST_PERIOD_S, _PAUSE_FACTOR * (time.monotonic() - started))

    def close(self) -> None:
        run = self._run
        saved = saved_steps(run.folder.checkpoints)
        state = "Finished" if run.finished and run.step in saved and not (run.failure or run.paused) else "Stopped"
        self._write("Diverged" if isinstance(run.failure, Diverging) else state, last=True)

    def _write(self, state: str, last: bool) -> None:
        space = self._space
        try:
            write_page(space.checkpoints, space.name, state, self._run.step, self._run.config.steps)
            if last and space.checkpoints.mirror:  # Earlier pages go with the next checkpoint.
                space.checkpoints.mirror.push_reports()
        except Exception as error:  # No run ends for its page's sake, and bucket clients raise their own kinds.
            log.warning("Could not write the page of %s: %r.", space.name, error)
