"""Counting the examples that the loader had to replace."""

import logging
from typing import Any

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost
from jaxtrain.errors import UsageError

log = logging.getLogger(__name__)
_FEWEST_EXAMPLES = 200  # The share is taken of at least this many, or one early mishap would exceed it.


class CountUnreadable(Hook):
    """Names each unreadable file once, reports how many examples were replaced, and refuses too many."""

    def __init__(self) -> None:
        self._count = 0
        self._pending: list[str] = []
        self._named: set[str] = set()

    def after_step(self, run: Run) -> None:
        self._pending += run.unreadable
        if not run.due(run.config.log_every):
            return
        found, self._pending = [problem for part in multihost.gather(self._pending) for problem in part], []
        for problem in sorted(set(found) - self._named):
            log.warning("Another example stands in for an unreadable one. %s", problem)
        self._named.update(found)
        self._count += len(found)
        if self._count:
            run.scalars["data/unreadable"] = self._count
        seen, limit = run.step * run.config.batch_size, run.config.data.max_unreadable
        if found and self._count > limit * max(seen, _FEWEST_EXAMPLES):
            raise UsageError(
                f"{self._count} examples were unreadable in {run.step} steps, more than data.max_unreadable={limit} "
                f"allows. Mend or remove the files, and resume. The latest: {found[-1]}"
            )

    def state(self) -> Any:
        return {"count": self._count, "pending": self._pending}

    def restore(self, state: Any) -> None:
        self._count, self._pending = state["count"], state["pending"] if multihost.is_first() else []
