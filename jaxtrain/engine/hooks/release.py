"""Keeping a CPU run's memory down."""

import gc
from collections.abc import Hashable

import jax

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.runtime import heap_end, release_free_memory

_NEW_BLOCK = 2**26


class ReleaseMemory(Hook):
    """Keeps one block of temporaries in memory.

    A CPU takes a block for each step as it is queued, so there the host does not run ahead. Small allocations may
    settle in a freed block. The next step then grows the heap, and what is left of the old block is given back.
    """

    def start(self, run: Run) -> None:
        self._seen: set[Hashable] = set()
        self._heap_end = heap_end()

    def after_step(self, run: Run) -> None:
        if jax.default_backend() == "cpu":
            if heap_end() > self._heap_end + _NEW_BLOCK:
                self._heap_end = heap_end()
                release_free_memory()
            jax.block_until_ready(run.metrics)
        if (phase := run.task.phase(run.step - 1)) not in self._seen:
            self._seen.add(phase)
            with run.aside():
                gc.collect()
                release_free_memory()
            self._heap_end = heap_end()
