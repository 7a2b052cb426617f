"""Keeping `report.html` up to date during training."""

import logging
import time

from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.reports.html import write_page
from jaxtrain.storage.checkpoint_manager import saved_steps
from jaxtrain.storage.workspace import Workspace

log = logging.getLogger(__name__)
_FIRST_AFTER_S = 30.0
_MIN_INTERVAL_S = 120.0
_INTERVAL_PER_WRITING_TIME = 100  # A page that is slow to write comes less often, so that it costs at most 1% of a run.


class WritePage(Hook):
    """Rewrites `report.html` every few minutes and at the end.

    It must come before `Save`. Hooks close in reverse order, so the last page then sees the last checkpoint.
    """

    def __init__(self, workspace: Workspace):
        self._workspace = workspace

    def start(self, run: Run) -> None:
        self._run = run
        self._next_write = time.monotonic() + _FIRST_AFTER_S

    def after_step(self, run: Run) -> None:
        if run.scalars and time.monotonic() >= self._next_write and not (run.finished or run.failure):
            with run.aside():
                started = time.monotonic()
                self._write("Training", is_last=False)
            writing_time = time.monotonic() - started
            self._next_write = started + max(_MIN_INTERVAL_S, _INTERVAL_PER_WRITING_TIME * writing_time)

    def close(self) -> None:
        self._write(_final_status(self._run), is_last=True)

    def _write(self, status: str, is_last: bool) -> None:
        checkpoints = self._workspace.checkpoints
        try:
            write_page(checkpoints, self._workspace.name, status, self._run.step, self._run.config.steps)
            if is_last and checkpoints.mirror:  # Earlier pages reach the mirror with the next checkpoint.
                checkpoints.mirror.push_reports()
        except Exception as error:  # A failed page must not end a run, and bucket clients raise their own types.
            log.warning("Could not write the page of %s: %r.", self._workspace.name, error)


def _final_status(run: Run) -> str:
    if isinstance(run.failure, Diverging):
        return "Diverged"
    is_saved = run.step in saved_steps(run.folder.checkpoints)
    return "Finished" if run.finished and is_saved and not (run.failure or run.paused) else "Stopped"
