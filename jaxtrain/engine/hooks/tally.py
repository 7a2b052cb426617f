"""Counting what a recipe's data leaves out."""

import logging
from typing import Any

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel import multihost

log = logging.getLogger(__name__)


class Tally(Hook):
    """Reports the sum of one of the batches' arrays since the run began. When it first counts any, it warns."""

    def __init__(self, key: str, reported_as: str, words_after_the_count: str):
        self._key, self._name, self._words = key, reported_as, words_after_the_count
        self._total = self._pending = 0

    def after_step(self, run: Run) -> None:
        self._pending += int(run.batch[self._key].sum())
        if not run.due(run.config.log_every):
            return
        new, self._pending = sum(multihost.gather(self._pending)), 0
        if new and not self._total:
            log.warning("%d %s. %s counts on.", new, self._words, self._name)
        self._total += new
        run.scalars[self._name] = self._total

    def state(self) -> Any:
        return {"total": self._total, "pending": self._pending}

    def restore(self, state: Any) -> None:
        self._total, self._pending = state["total"], state["pending"] if multihost.is_first() else 0
