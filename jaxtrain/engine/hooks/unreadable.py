"""Counting the examples that the loader had to replace."""

import logging
from typing import Any

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost
from jaxtrain.errors import UsageError

log = logging.getLogger(__name__)
_MIN_EXAMPLES = 200  # The limit is a fraction of at least this many examples, or one early bad file would exceed it.


class CountUnreadable(Hook):
    """Names each unreadable file once, logs how many examples were replaced, and stops the run if too many were."""

    def __init__(self, log_every: int, batch_size: int, max_fraction: float):
        self._log_every = log_every
        self._batch_size = batch_size
        self._max_fraction = max_fraction
        self._count = 0
        self._pending: list[str] = []  # This process's problems since the last log.
        self._already_logged: set[str] = set()

    def after_step(self, run: Run) -> None:
        self._pending += run.unreadable
        if not run.due(self._log_every):
            return
        problems = [problem for of_one_process in multihost.gather(self._pending) for problem in of_one_process]
        self._pending = []
        for problem in sorted(set(problems) - self._already_logged):
            log.warning("Another example stands in for an unreadable one. %s", problem)
        self._already_logged.update(problems)
        self._count += len(problems)
        if self._count:
            run.scalars["data/unreadable"] = self._count

        examples_so_far = run.step * self._batch_size
        if problems and self._count > self._max_fraction * max(examples_so_far, _MIN_EXAMPLES):
            raise UsageError(
                f"{self._count} examples were unreadable in {run.step} steps, more than "
                f"data.max_unreadable={self._max_fraction} allows. Mend or remove the files, and resume. "
                f"The latest: {problems[-1]}"
            )

    def state(self) -> Any:
        return {"count": self._count, "pending": self._pending}

    def restore(self, state: Any) -> None:
        self._count = state["count"]
        # The saved state is the first process's, so the others would count its pending problems again.
        self._pending = state["pending"] if multihost.is_first_process() else []
