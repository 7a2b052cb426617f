"""Counting what a recipe's data pipeline drops, such as boxes beyond a fixed maximum."""

import logging
from typing import Any

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost

log = logging.getLogger(__name__)


class Tally(Hook):
    """Logs the running total of one of the batch's arrays, and warns once when it first becomes positive.

    Args:
      key: the array in the batch that holds each example's count.
      reported_as: the name under which the total is logged.
      words_after_the_count: the text of the warning, such as "boxes were left out so far".
    """

    def __init__(self, key: str, reported_as: str, words_after_the_count: str):
        self._key = key
        self._reported_as = reported_as
        self._warning = words_after_the_count
        self._total = 0
        self._pending = 0  # This process's count since the last log.

    def start(self, run: Run) -> None:
        self._log_every: int = run.config.log_every

    def after_step(self, run: Run) -> None:
        self._pending += int(run.batch[self._key].sum())
        if not run.due(self._log_every):
            return
        increase = sum(multihost.gather(self._pending))
        self._pending = 0
        if increase and not self._total:
            log.warning("%d %s. %s keeps the count.", increase, self._warning, self._reported_as)
        self._total += increase
        run.scalars[self._reported_as] = self._total

    def state(self) -> Any:
        return {"total": self._total, "pending": self._pending}

    def restore(self, state: Any) -> None:
        self._total = state["total"]
        # The saved state is the first process's, so the others would add its pending count again.
        self._pending = state["pending"] if multihost.is_first_process() else 0
