"""Setting up a run, new or resumed, handing it to the loop, and rolling it back if it diverges."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import jax
from clu import parameter_overview
from ml_collections import ConfigDict

from jaxtrain.config.checks import check_patterns
from jaxtrain.data.images import write_picture
from jaxtrain.data.loader import Loader
from jaxtrain.engine.diagnosis import describe_diagnosis, diagnose, gradient_flow
from jaxtrain.engine.epochs import make_loader
from jaxtrain.engine.hooks import standard_hooks
from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.hooks.page import WritePage
from jaxtrain.engine.hooks.save import Save, restore_progress
from jaxtrain.engine.loop import Hook, Run, run_loop
from jaxtrain.engine.parallel import data_parallel, multihost
from jaxtrain.engine.resume import check_ranking, continued_record, without_outdated_scores
from jaxtrain.engine.step.precision import resolve_precision
from jaxtrain.engine.step.state import Plan, TrainState, init_state
from jaxtrain.engine.task import Task, Variables
from jaxtrain.errors import Diverged
from jaxtrain.runtime import run_once
from jaxtrain.storage.checkpoint import Checkpoint
from jaxtrain.storage.run_folder import write_json
from jaxtrain.storage.run_record import RunRecord, SavedRun
from jaxtrain.storage.workspace import Workspace
from jaxtrain.trees import named_leaves

log = logging.getLogger(__name__)


def variable_shapes(task: Task) -> Variables:
    """Traces `init` without compiling it."""
    return jax.eval_shape(lambda: task.init(jax.random.key(0)))


class Start(NamedTuple):
    """How a run begins or goes on."""

    config: ConfigDict  # As it is saved, with durations that may be in epochs.
    record: RunRecord
    saved: SavedRun | None  # The run that is resumed.
    initial_variables: Callable[[], Variables]  # For a run without a checkpoint.


def train(task: Task, config: ConfigDict, space: Workspace, start: Start, hooks: Sequence[Hook] = ()) -> TrainState:
    """Trains from the newest sound checkpoint or, if there is none, from the initial variables.

    The config's durations are in steps.
    """
    return _Trainer(task, config, space, start).train(hooks)


class _Trainer:
    """Only the first process reads and writes the run folder. The others have no checkpoint, and are told of it."""

    def __init__(self, task: Task, config: ConfigDict, space: Workspace, start: Start):
        self._task, self._config, self._space, self._start, self._record = task, config, space, start, start.record
        self._plan, self._mesh = Plan.from_config(task, config), data_parallel.all_devices()
        data_parallel.require_divisible(config.batch_size, config.accumulate, self._mesh)
        self._steps = data_parallel.ParallelSteps(self._plan, self._mesh, config.parallel, task.phase)
        self._stop_at = min(config.stop_at or config.steps, config.steps)

    def train(self, users_hooks: Sequence[Hook]) -> TrainState:
        config, checkpoint = self._config, multihost.on_first(self._resume_point)
        step, progress = multihost.gather((checkpoint.step, checkpoint.progress) if checkpoint else (0, None))[0]
        self._record = RunRecord(**multihost.gather(asdict(self._record))[0])
        if step >= self._stop_at:
            more = f" Pass --config.stop_at=0 to go on to step {config.steps}." if step < config.steps else ""
            log.info("%s is finished, at step %d.%s", self._space.name, step, more)
            if progress["failed"]:
                log.warning("That step ended in an error. If it has no scores, get them with --mode=eval.")
            return self._run_from(checkpoint).state
        if progress:
            check_ranking(self._space.name, self._task, progress)
        if checkpoint:
            log.info("Resuming from %s.", checkpoint.path)
        loader = make_loader(self._task, config)
        epoch = loader.steps_per_epoch  # Opens the data, so that a mistake there shows before anything compiles.
        hooks = [*users_hooks, *self._task.hooks(), *standard_hooks(self._task, config)]
        run, save = self._run_from(checkpoint), Save(self._space.archive, hooks) if multihost.is_first() else None
        del checkpoint
        multihost.on_first(partial(self._announce, run))
        while True:
            if progress:
                restore_progress(run, hooks, without_outdated_scores(progress, self._record, config))
            run.ranked_after = self._record.ranked_after
            run.steps_per_epoch = config.steps_per_epoch or epoch
            run.part_size = math.lcm(config.batch_size // (self._mesh.size * config.accumulate), loader.entry_rows)
            batches = loader.batches(run.position(run.step), jax.process_index(), jax.process_count())
            try:
                with closing(batches):
                    run_loop(run, self._steps, batches, [*hooks, *([WritePage(self._space), save] if save else [])])
                return run.state
            except Diverging as diverging:
                if len(run.rollbacks) >= config.divergence.rollbacks:
                    raise Diverged(self._diagnosis(run, loader, diverging)) from None
                run, progress = self._rolled_back(run, diverging, save.progress_at_start if save else None)

    def _resume_point(self) -> Checkpoint | None:
        saved, checkpoint = self._start.saved, self._space.newest_checkpoint()
        if saved and checkpoint:
            self._record = continued_record(self._record, saved, checkpoint, self._task, self._start.config)
            self._space.archive.kept_steps = self._record.kept_steps
            self._space.archive.upload()
        return checkpoint

    def _run_from(self, checkpoint: Checkpoint | None) -> Run:
        initialise = partial(init_state, self._plan)
        shapes = jax.eval_shape(initialise, variable_shapes(self._task))
        check_patterns(self._config, shapes.variables)
        own = multihost.on_first(
            lambda: checkpoint.state(shapes) if checkpoint else run_once(initialise, self._start.initial_variables())
        )
        state = data_parallel.replicate(multihost.arrays_of_first(own, shapes), self._mesh)
        return Run(self._task, self._config, self._space.folder, state, int(state.step), self._stop_at)

    def _rolled_back(self, run: Run, diverging: Diverging, progress_at_start: dict | None) -> tuple[Run, dict]:
        """Goes back past the last applied update too, which may be the one that ruined the weights."""
        checkpoint = multihost.on_first(partial(self._space.archive.newest, before=diverging.first_step - 1))
        earlier = self._run_from(checkpoint)
        progress = multihost.gather(checkpoint.progress if checkpoint else progress_at_start)[0]
        progress["rollbacks"] = [*run.rollbacks, [run.step, earlier.step]]
        log.warning(
            "Steps %d to %d were not finite. Rolling back to step %d, with new data (rollback %d of %d).",
            *(diverging.first_step, run.step, earlier.step, len(run.rollbacks) + 1, self._config.divergence.rollbacks),
        )
        return earlier, progress

    def _diagnosis(self, run: Run, loader: Loader, diverging: Diverging) -> str:
        def examine() -> str:
            log.warning("Training has diverged. Looking for the cause, which compiles once more.")
            step = diverging.first_step - 1
            with closing(loader.batches(run.position(step))) as batches:
                loaded = next(batches)
            state = data_parallel.on_one_device(run.state)._replace(step=jax.numpy.int32(step))
            found = diagnose(
                self._plan, diverging.objective, state, self._task.phase(step), loaded, loader.source, run.part_size
            )
            write_json(run.folder.path / "diagnosis.json", found)
            write_picture(run.folder.path / "gradient_flow.png", gradient_flow(found["gradients"]))
            self._space.archive.upload()
            return describe_diagnosis(found)

        return (
            f"Steps {diverging.first_step} to {run.step} were all skipped, after {len(run.rollbacks)} rollbacks. "
            f"{multihost.from_first(examine)}\nSee {self._space.name}/diagnosis.json. "
            "If the data is sound, lower optimizer.lr or raise the precision."
        )

    def _announce(self, run: Run) -> None:
        self._space.claim(self._start.config, self._record)
        params = named_leaves(run.state.variables["params"])
        overview = parameter_overview.get_parameter_overview(params, include_stats=False)
        (run.folder.path / "parameters.txt").write_text(overview + "\n", encoding="utf-8")
        log.info(
            "Training %s parameters in %s on %d x %s%s, into %s (see report.html there). The first step compiles.",
            f"{sum(leaf.size for leaf in params.values()):,}",
            resolve_precision(run.config.precision),
            self._mesh.size,
            self._mesh.devices.flat[0].device_kind,
            f" in {jax.process_count()} processes" if jax.process_count() > 1 else "",
            self._space.name,
        )
