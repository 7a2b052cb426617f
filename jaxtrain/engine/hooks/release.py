"""Limiting the memory use of training on a CPU."""

import gc
from collections.abc import Hashable

import jax

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.runtime import heap_end, release_free_memory

_HEAP_GROWTH_BYTES = 2**26  # Growth beyond this is taken to be a new block of a step's temporaries.


class ReleaseMemory(Hook):
    """Keeps no more than one block of a step's temporaries in memory, and frees what a compilation leaves behind.

    On a CPU, XLA allocates a block for each step as it is queued, so there the host is kept from running ahead. Small
    allocations may settle in a freed block. The next step then grows the heap, and the old block's rest is released.
    """

    def start(self, run: Run) -> None:
        self._compiled_phases: set[Hashable] = set()
        self._heap_end = heap_end()

    def after_step(self, run: Run) -> None:
        if jax.default_backend() == "cpu":
            if heap_end() > self._heap_end + _HEAP_GROWTH_BYTES:
                self._heap_end = heap_end()
                release_free_memory()
            jax.block_until_ready(run.metrics)
        phase = run.task.phase(run.step - 1)
        if phase not in self._compiled_phases:
            self._compiled_phases.add(phase)
            with run.aside():
                gc.collect()
                release_free_memory()
            self._heap_end = heap_end()
