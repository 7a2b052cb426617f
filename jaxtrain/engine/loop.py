"""The training loop: take a batch, step, call the hooks."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxtrain.engine.devices import Step
from jaxtrain.engine.run_folder import RunFolder
from jaxtrain.engine.state import TrainState
from jaxtrain.engine.step import Metrics
from jaxtrain.engine.task import Batch, Pictures, Task


@dataclass
class Run:
    """The run as hooks see it. Reading `state` or `metrics` waits for the device; nothing else here does."""

    task: Task
    config: ConfigDict
    folder: RunFolder
    state: TrainState
    step: int  # Finished steps.
    stop_at: int  # A hook may lower this to end the run.
    best_step: int | None = None  # Its checkpoint is kept.
    failure: Exception | None = None  # What a hook raised at this step.
    batch: Batch = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)  # Whatever a hook puts here is reported at this step.
    pictures: Pictures = field(default_factory=dict)  # Likewise.
    data_wait_s: float = 0.0  # In total, as is the next.
    aside_s: float = 0.0

    @property
    def finished(self) -> bool:
        return self.step >= self.stop_at

    def due(self, every: int) -> bool:
        """True every so many steps and at the end. 0 means only at the end, and -1 never."""
        return every >= 0 and (self.finished or (every > 0 and self.step % every == 0))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work that does not count towards the time per step."""
        jax.block_until_ready(self.metrics)
        started = time.perf_counter()
        yield
        self.aside_s += time.perf_counter() - started


class Hook:
    """Host-side work between steps. Override what you need."""

    def start(self, run: Run) -> None:
        """Called before the first step, after `restore`."""

    def after_step(self, run: Run) -> None:
        pass

    def close(self) -> None:
        """Called however the run ends."""

    def state(self) -> Any:
        """JSON values to checkpoint, under the name of the hook's class."""

    def restore(self, state: Any) -> None:
        """Gets back what `state` returned, when a run resumes."""


def run_loop(run: Run, steps: Callable[[Hashable], Step], batches: Iterator[Batch], hooks: Sequence[Hook]) -> None:
    with ExitStack() as stack:
        for hook in hooks:
            hook.start(run)
            stack.callback(hook.close)
        while not run.finished:
            asked = time.perf_counter()
            run.batch = next(batches)
            run.data_wait_s += time.perf_counter() - asked
            run.state, run.metrics = steps(run.task.phase(run.step))(run.state, run.batch)
            run.step += 1
            run.scalars, run.pictures = {}, {}
            for hook in hooks:
                try:
                    hook.after_step(run)
                except Exception as error:  # The later hooks still run, so that the finished step is saved.
                    run.failure = run.failure or error
            if run.failure:
                raise run.failure
