"""Keeping `report.html` up to date during training."""

import logging
import time
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.reports.html import write_page
from jaxtrain.reports.plots import Mark
from jaxtrain.storage.checkpoint_manager import saved_steps
from jaxtrain.storage.workspace import Workspace

log = logging.getLogger(__name__)
_FIRST_AFTER_S = 30.0
_MIN_INTERVAL_S = 120.0
_PHASE_SAMPLES, _MAX_PHASE_CHANGES = 200, 5
_INTERVAL_PER_WRITING_TIME = 100  # A page that is slow to write comes less often, so that it costs at most 1% of a run.


class WritePage(Hook):
    """Rewrites `report.html` every few minutes and at the end.

    It must come before `Save`. Hooks close in reverse order, so the last page then sees the last checkpoint.
    """

    def __init__(self, workspace: Workspace):
        self._workspace = workspace

    def start(self, run: Run) -> None:
        self._run = run
        self._marks = [*_phase_changes(run), *(Mark(text, *steps) for text, steps in run.ramps.items())]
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
            self._workspace.require_ownership()
            write_page(checkpoints, self._workspace.name, status, self._run.step, self._run.config.steps, self._marks)
            if is_last and checkpoints.mirror:  # Earlier pages reach the mirror with the next checkpoint.
                checkpoints.mirror.push_reports()
        except Exception as error:  # A failed page must not end a run, and bucket clients raise their own types.
            log.warning("Could not write the page of %s: %r.", self._workspace.name, error)


class MarkRamps(Hook):
    """Fills in `Run.ramps`."""

    def __init__(self, ramps: Mapping[str, tuple[int, int]]):
        self._ramps = ramps

    def start(self, run: Run) -> None:
        run.ramps |= self._ramps


def _phase_changes(run: Run) -> list[Mark]:
    """Returns nothing for a phase that keeps changing, such as a random image size."""
    marks: list[Mark] = []
    steps, phase_at = run.config.steps, run.task.phase
    for start, end in pairwise([*range(0, steps, max(1, steps // _PHASE_SAMPLES)), steps - 1]):
        if (before := phase_at(start)) != phase_at(end):
            step = next(step for step in range(start, end + 1) if phase_at(step) != before)
            marks.append(Mark(f"The phase becomes {_describe_phase(before, phase_at(step))}", step, step))
        if len(marks) > _MAX_PHASE_CHANGES:
            return []
    return marks


def _describe_phase(before: Any, after: Any) -> str:
    if not (hasattr(after, "_fields") and type(before) is type(after)):
        return str(after)
    return ", ".join(f"{name}={new}" for name, old, new in zip(after._fields, before, after, strict=True) if old != new)


def _final_status(run: Run) -> str:
    if isinstance(run.failure, Diverging):
        return "Diverged"
    is_saved = run.step in saved_steps(run.folder.checkpoints)
    return "Finished" if run.finished and is_saved and not (run.failure or run.paused) else "Stopped"
