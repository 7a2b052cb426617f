"""The training loop: take a batch, step, call the hooks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxtrain.data.loader import Loaded
from jaxtrain.engine.parallel.data_parallel import Step
from jaxtrain.engine.step.state import TrainState
from jaxtrain.engine.step.train_step import Metrics
from jaxtrain.engine.task import Batch, Pictures, Task
from jaxtrain.storage.run_folder import RunFolder


@dataclass
class Run:
    """The run as hooks see it. Reading `state` or `metrics` waits for the device; nothing else here does."""

    task: Task
    config: ConfigDict
    folder: RunFolder
    state: TrainState
    step: int  # Finished steps.
    stop_at: int  # A hook may lower this to end the run.
    steps_per_epoch: float = 1.0
    part_size: int = 1  # The rows of a micro-batch, or as many more as hold whole entries of the source.
    ranking: list[tuple[int, float]] = field(default_factory=list)  # The best steps and scores. They are kept.
    ranked_after: int = 0  # Scores up to this step were measured otherwise, and are not ranked.
    on_training_data: bool = False  # Whether the latest evaluation scored data that is trained on.
    rollbacks: list[list[int]] = field(default_factory=list)  # From which step and to which.
    failure: Exception | None = None  # What a hook or the loader raised at this step.
    batch: Batch = field(default_factory=dict)  # This process's share, on the host.
    unreadable: list[str] = field(default_factory=list)  # Why examples of it were replaced.
    metrics: Metrics = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)  # Whatever a hook puts here is reported at this step.
    pictures: Pictures = field(default_factory=dict)  # Likewise.
    summary: dict[str, Any] = field(default_factory=dict)  # To be written as `summary.json`.
    data_wait_s: float = 0.0  # In total, as is the next.
    aside_s: float = 0.0

    @property
    def finished(self) -> bool:
        return self.step >= self.stop_at

    @property
    def paused(self) -> bool:
        """Whether the config's `stop_at` ends the run here, before its last step."""
        return self.step == self.config.stop_at < self.config.steps

    @property
    def best_step(self) -> int | None:
        return self.ranking[0][0] if self.ranking else None

    @property
    def best_value(self) -> float | None:
        return self.ranking[0][1] if self.ranking else None

    @property
    def eval_every(self) -> int:
        """The period at this step."""
        changes = self.config.eval_changes
        later = [period for step, period in sorted(zip(changes[::2], changes[1::2], strict=True)) if step < self.step]
        return next(filter(None, reversed(later)), self.config.eval_every)

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return self._epochs_at(self.step)

    @property
    def ends_epoch(self) -> bool:
        return self.epoch > self._epochs_at(self.step - 1)

    def _epochs_at(self, step: int) -> int:
        return int(step / self.steps_per_epoch + 1e-9)

    def position(self, step: int) -> int:
        """Which batch of the data follows `step` finished steps. A rollback passes over the batches that it undid."""
        return step + sum(origin - target for origin, target in self.rollbacks)

    def due(self, every: int) -> bool:
        """True every so many steps and at the end. 0 means only at the end, and -1 never."""
        return every >= 0 and (self.finished or self.on_period(every))

    def on_period(self, every: int) -> bool:
        """Like `due`, but never merely because the run ends. What steers training must not depend on `stop_at`."""
        return every > 0 and self.step % every == 0

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work that does not count towards the time per step."""
        jax.block_until_ready(self.metrics)
        started = time.perf_counter()
        yield
        self.aside_s += time.perf_counter() - started


class Hook:
    """Host-side work between steps, in every process. Override what you need."""

    def start(self, run: Run) -> None:
        """Called before the first step, after `restore`. A rollback closes, restores and starts a hook again."""

    def after_step(self, run: Run) -> None:
        pass

    def after_epoch(self, run: Run) -> None:
        """Called right after `after_step`, at the step that completes an epoch."""

    def close(self) -> None:
        """Called however the run ends."""

    def state(self) -> Any:
        """JSON values to checkpoint, under the name of the hook's class."""

    def restore(self, state: Any) -> None:
        """Gets back what `state` returned, when a run resumes."""


def run_loop(run: Run, steps: Callable[[int], Step], batches: Iterator[Loaded], hooks: Sequence[Hook]) -> None:
    with ExitStack() as stack:
        for hook in hooks:
            hook.start(run)
            stack.callback(hook.close)
        upcoming = _timed_next(run, batches)
        while not run.finished:
            run.batch, run.unreadable = upcoming.arrays, upcoming.unreadable
            run.state, run.metrics = steps(run.step)(run.state, run.batch)
            run.step += 1
            run.scalars, run.pictures = {}, {}
            with _deferred_failure(run):
                upcoming = upcoming if run.finished else _timed_next(run, batches)
            for hook in hooks:
                with _deferred_failure(run):
                    hook.after_step(run)
                    if run.ends_epoch:
                        hook.after_epoch(run)
            if run.failure:
                raise run.failure


def _timed_next(run: Run, batches: Iterator[Loaded]) -> Loaded:
    """The host runs ahead of the device, so a wait counts only if the device has run out of work by its end."""
    asked = time.perf_counter()
    loaded = next(batches)
    if run.state.step.is_ready():  # type: ignore[attr-defined]
        run.data_wait_s += time.perf_counter() - asked
    return loaded


@contextmanager
def _deferred_failure(run: Run) -> Iterator[None]:
    """Lets the remaining hooks run, so that the finished step is saved."""
    try:
        yield
    except Exception as error:
        run.failure = run.failure or error
