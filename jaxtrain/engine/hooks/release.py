"""Keeping a CPU run's memory down."""

import gc
from collections.abc import Hashable

from jaxtrain.engine.loop import Hook, Run
from jaxtrain.runtime import release_free_memory


class ReleaseMemory(Hook):
    """After a program's first step.

    Whatever is allocated during that step can fence its temporaries in, so that the later steps take a second block.
    """

    def start(self, run: Run) -> None:
        self._seen: set[Hashable] = set()

    def after_step(self, run: Run) -> None:
        if (phase := run.task.phase(run.step - 1)) not in self._seen:
            self._seen.add(phase)
            with run.aside():
                gc.collect()
                release_free_memory()
