"""The training loop: take a batch, step, call the hooks."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.engine.feeding import FedBatch
from jaxtrain.engine.parallel.data_parallel import Step
from jaxtrain.engine.step.state import TrainState
from jaxtrain.engine.step.train_step import Metrics
from jaxtrain.engine.task import Batch, Pictures, Task
from jaxtrain.errors import LeaseLost
from jaxtrain.storage.run_folder import RunFolder


@dataclass(frozen=True)
class _Timetable:
    """The config's keys that say when a run ends and when it is evaluated."""

    steps: int
    stop_at: int
    eval_every: int
    eval_changes: tuple[int, ...]


@dataclass
class Run:
    """The training run as a `Hook` sees it. The engine creates it, and updates it at every step.

    The host runs ahead of the devices. Reading the values in `state` or `metrics` waits for them; nothing else does.

    Attributes:
      task: the task that is being trained.
      config: the resolved config.
      folder: the run folder, whose location is `folder.path`.
      state: the state after the latest step. Its buffers are donated to the next step, so copy what you keep.
      step: the number of finished steps.
      stop_at: the step at which training ends. A hook may lower it to stop the run.
      steps_per_epoch: the length of an epoch.
      part_size: the size of a micro-batch, rounded up to a multiple that holds whole entries of the source.
      ranking: the steps and scores of the best evaluations, best first. Their checkpoints are kept.
      ranked_after: scores up to this step came from other data or settings, and are not ranked.
      on_training_data: whether the latest evaluation scored data that is also trained on.
      rollbacks: each rollback so far, as the step that it went back from and the step that it went back to.
      failure: the exception that the loader or an earlier hook raised at this step. It is raised after the last hook.
      batch: this process's share of the latest batch, on the host.
      unreadable: an error message for each example of that batch that had to be replaced.
      metrics: the latest step's metrics, on the device.
      scalars: the values to log at this step, by name. A hook may add its own.
      pictures: the images to write at this step, by name. A hook may add its own.
      summary: the next content of `summary.json`, until it has been written.
      ramps: the first and the last step of each gradual change of the loss, by its description. The report marks them.
      data_wait_s: the total time for which the devices have waited for data, in seconds.
      aside_s: the total time spent inside `aside`, in seconds.
    """

    task: Task
    config: ConfigDict
    folder: RunFolder
    state: TrainState
    step: int
    stop_at: int
    steps_per_epoch: float = 1.0
    part_size: int = 1
    ranking: list[tuple[int, float]] = field(default_factory=list)
    ranked_after: int = 0
    on_training_data: bool = False
    rollbacks: list[list[int]] = field(default_factory=list)
    failure: Exception | None = None
    batch: Batch = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    pictures: Pictures = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    ramps: dict[str, tuple[int, int]] = field(default_factory=dict)
    data_wait_s: float = 0.0
    aside_s: float = 0.0

    @cached_property
    def _timetable(self) -> _Timetable:
        return settings_from(_Timetable, self.config)

    @property
    def row(self) -> dict[str, float]:
        """This step's row of `metrics.jsonl`, as far as the hooks have filled it."""
        return {"step": self.step, **dict(sorted(self.scalars.items()))}

    @property
    def finished(self) -> bool:
        """Whether the latest step was the last one of this command."""
        return self.step >= self.stop_at

    @property
    def paused(self) -> bool:
        """Whether the config's `stop_at` ends the run here, before its last step."""
        return self.step == self._timetable.stop_at < self._timetable.steps

    @property
    def best_step(self) -> int | None:
        """The step of the best evaluation, or None before the first."""
        return self.ranking[0][0] if self.ranking else None

    @property
    def best_value(self) -> float | None:
        """The score of the best evaluation, or None before the first."""
        return self.ranking[0][1] if self.ranking else None

    @property
    def eval_every(self) -> int:
        """The evaluation interval that applies at this step, given the config's `eval_changes`."""
        interval = self._timetable.eval_every
        changes = self._timetable.eval_changes
        for after_step, new_interval in sorted(zip(changes[::2], changes[1::2], strict=True)):
            if after_step < self.step and new_interval:
                interval = new_interval
        return interval

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._epochs_at(self.step)

    @property
    def ends_epoch(self) -> bool:
        """Whether the latest step completed an epoch."""
        return self.epoch > self._epochs_at(self.step - 1)

    def _epochs_at(self, step: int) -> int:
        return int(step / self.steps_per_epoch + 1e-9)

    def position(self, step: int) -> int:
        """Returns the index of the batch that follows `step` steps. The batches that a rollback undid are skipped."""
        return step + sum(origin - target for origin, target in self.rollbacks)

    def due(self, every: int) -> bool:
        """Returns True every `every` steps and at the end. 0 means only at the end, and -1 never."""
        return every >= 0 and (self.finished or self.on_period(every))

    def on_period(self, every: int) -> bool:
        """Returns True every `every` steps, but not merely because the run ends.

        Use this for anything that affects training, whose result must not depend on where a run was paused.
        """
        return every > 0 and self.step % every == 0

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Excludes the enclosed work, such as an evaluation, from the measured time per step."""
        jax.block_until_ready(self.metrics)
        started = time.perf_counter()
        yield
        self.aside_s += time.perf_counter() - started


class Hook:
    """A callback that runs on the host between training steps, in every process. Override the methods that you need.

    Pass hooks to `train`, or return them from `Task.hooks`. They run before the standard ones, so whatever they put
    into `run.scalars` or `run.pictures` is logged at the same step.

    Example:
      >>> import tempfile, jaxtrain
      >>> class StopAfterTwoSteps(jaxtrain.Hook):
      ...     def after_step(self, run):
      ...         if run.step == 2:
      ...             run.stop_at = run.step
      >>> config = jaxtrain.load_config("examples/new_task.py", {"steps": 3})
      >>> with tempfile.TemporaryDirectory() as workdir:
      ...     int(jaxtrain.train(config, workdir, hooks=[StopAfterTwoSteps()]).step)
      2
    """

    def start(self, run: Run) -> None:
        """Runs before the first step, after `restore`. A rollback closes, restores and starts a hook again."""

    def after_step(self, run: Run) -> None:
        """Runs after every step. If it raises, the step is still saved before the exception ends the run."""

    def after_epoch(self, run: Run) -> None:
        """Runs right after `after_step`, at the step that completes an epoch."""

    def after_report(self, run: Run, values: Mapping[str, float]) -> None:
        """Gets each row of `metrics.jsonl`, in the first process only. The step's pictures are in `run.pictures`."""

    def close(self) -> None:
        """Runs when training ends, whether it finished or failed."""

    def state(self) -> Any:
        """Returns JSON values to save in each checkpoint, under the name of the hook's class."""

    def restore(self, state: Any) -> None:
        """Takes back what `state` returned, when a run resumes or rolls back."""


def run_loop(run: Run, steps: Callable[[int], Step], batches: Iterator[FedBatch], hooks: Sequence[Hook]) -> None:
    """Trains until `run.stop_at`. `steps` returns the compiled step to run after a given number of steps."""
    with ExitStack() as stack:
        for hook in hooks:
            hook.start(run)
            stack.callback(hook.close)
        upcoming = _next_batch(run, batches)
        while not run.finished:
            run.batch = upcoming.on_host.arrays
            run.unreadable = upcoming.on_host.unreadable
            run.state, run.metrics = steps(run.step)(run.state, upcoming.on_devices)
            run.step += 1
            run.scalars = {}
            run.pictures = {}
            if not run.finished:
                with _defer_failure(run):
                    upcoming = _next_batch(run, batches)
            for hook in hooks:
                with _defer_failure(run):
                    hook.after_step(run)
                    if run.ends_epoch:
                        hook.after_epoch(run)
            if run.failure:
                raise run.failure


def _next_batch(run: Run, batches: Iterator[FedBatch]) -> FedBatch:
    """Fetches a batch. The time counts as waiting for data only if the device has run out of work by then."""
    started = time.perf_counter()
    loaded = next(batches)
    if run.state.step.is_ready():  # type: ignore[attr-defined]
        run.data_wait_s += time.perf_counter() - started
    return loaded


@contextmanager
def _defer_failure(run: Run) -> Iterator[None]:
    """Stores an exception in `run.failure`, so that the remaining hooks run and the finished step is saved."""
    try:
        yield
    except LeaseLost:
        raise
    except Exception as error:
        run.failure = run.failure or error
