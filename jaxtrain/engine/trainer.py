"""`train`: sets up a run, hands it to the loop, and rolls it back if it diverges."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
from clu import parameter_overview
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.images import write_picture
from jaxtrain.data.loader import Loader
from jaxtrain.engine import resume
from jaxtrain.engine.build import given_task, make_loader, unresolved_task
from jaxtrain.engine.diagnosis import describe_diagnosis, diagnose, plot_gradient_flow
from jaxtrain.engine.feeding import feed, with_workers
from jaxtrain.engine.hooks.divergence import Diverging
from jaxtrain.engine.hooks.page import WritePage
from jaxtrain.engine.hooks.report import PassOnReports
from jaxtrain.engine.hooks.save import RequireOwnership, Save, SaveSettings, restore_progress
from jaxtrain.engine.hooks.standard import standard_hooks
from jaxtrain.engine.initialize import check_patterns, frozen_variables, initial_variables, variable_shapes
from jaxtrain.engine.loop import Hook, Run, run_loop
from jaxtrain.engine.out_of_memory import explain_oom
from jaxtrain.engine.parallel import data_parallel, multihost
from jaxtrain.engine.start import Start, plan_start
from jaxtrain.engine.step.precision import resolve_precision, use_matmul_precision
from jaxtrain.engine.step.state import Plan, TrainState, init_state
from jaxtrain.engine.task import PublishedWeights, Task
from jaxtrain.errors import Diverged, UsageError
from jaxtrain.paths import as_path
from jaxtrain.runtime import releasing_compiler_memory, run_once
from jaxtrain.storage.checkpoint import Checkpoint
from jaxtrain.storage.run_folder import write_json
from jaxtrain.storage.run_record import RunRecord
from jaxtrain.storage.trust import allow_code
from jaxtrain.storage.workspace import Workspace
from jaxtrain.trees import named_leaves
from jaxtrain.weights.selection import Weights

log = logging.getLogger(__name__)
Progress = dict[str, Any]  # The JSON part of a checkpoint: the ranking, the rollbacks and the hooks' states.


def train(
    config: ConfigDict,
    workdir: str | Path,
    weights: str | Path | Weights | None = None,
    hooks: Sequence[Hook] = (),
    *,
    overwrite: bool = False,
    task: Task | Callable[[ConfigDict], Task] | None = None,
) -> TrainState:
    """Trains in a run folder, or resumes the run that is there.

    Args:
      config: a config from `load_config`.
      workdir: the run folder, or the address of one in a bucket.
      weights: a run folder, a checkpoint folder or a weights file to start from, as for fine-tuning.
      hooks: called after every step, before the task's own hooks and the standard ones.
      overwrite: whether to take over a mirror that this run last wrote to from another folder.
      task: a task, or the function that builds one from the config, in place of the one that `config.task` names. It
        is not saved, so pass it again to resume or to evaluate.

    Returns:
      The state after the last step.

    Raises:
      UsageError: the config, the data or the weights are wrong, or are not those of the run in `workdir`.
      Interrupted: a signal stopped training, after the step was saved.
      Failure: training diverged, or the last checkpoint could not be saved.

    Example:
      >>> import tempfile, jaxtrain
      >>> config = jaxtrain.load_config("examples/new_task.py", {"steps": 3})
      >>> with tempfile.TemporaryDirectory() as workdir:
      ...     int(jaxtrain.train(config, workdir).step)
      3
    """
    workdir = as_path(workdir)
    if isinstance(weights, str | Path):
        weights = Weights(as_path(weights))
    with given_task(config, task) as config:
        return _train(config, workdir, weights, hooks, overwrite)


def _train(
    config: ConfigDict, workdir: Path, weights: Weights | None, hooks: Sequence[Hook], overwrite: bool
) -> TrainState:
    unresolved_task(config)  # A mistake in the settings shows before any file is read.
    multihost.avoid_divergent_caches()
    with Workspace(workdir, config) as workspace, use_matmul_precision(config.precision):
        start = plan_start(workspace, config, weights, take_over_mirror=overwrite)
        allow_code(start.config, workdir)
        trainer = _Trainer(workspace, workdir, start)
        if not (start.resumed or start.weights):
            _train_frozen_networks(start, workdir)
        with explain_oom(start.task, start.config, training=True), releasing_compiler_memory():
            return trainer.run(hooks)


def _train_frozen_networks(start: Start, workdir: Path) -> None:
    """Trains those whose weights were not given. Each is a run of its own, which resumes like any other."""
    for name, network in start.task.frozen.items():
        if network.weights:
            frozen_variables(name, network, workdir)  # A mistake here shows before the others train.
        elif network.command:
            raise UsageError(
                f"This preset needs a trained {name} network, and {name}.weights is empty. First run\n"
                f"    {network.command} --workdir=runs/{name}\n"
                f"and then add --config.{name}.weights=runs/{name} to this command."
            )
    for name, network in start.task.frozen.items():
        if not network.weights:
            log.info("First, the %s.", name)
            train(network.config, workdir / name)


class _Trainer:
    """Only the first process reads and writes the run folder. It tells the others what its checkpoint holds."""

    def __init__(self, workspace: Workspace, workdir: Path, start: Start):
        self._workspace = workspace
        self._workdir = workdir
        self._start = start
        self._config = start.config
        self._task = start.task
        self._record = start.record
        self._plan = Plan.from_config(start.task, start.config)
        self._mesh = data_parallel.all_devices()
        data_parallel.require_divisible(start.config.batch_size, start.config.accumulate, self._mesh)
        self._steps = data_parallel.ParallelSteps(self._plan, self._mesh, start.config.parallel, start.task.phase)
        self._stop_at = min(start.config.stop_at or start.config.steps, start.config.steps)

    def run(self, users_hooks: Sequence[Hook]) -> TrainState:
        checkpoint = multihost.on_first(self._resume_point)
        step, progress = multihost.gather((checkpoint.step, checkpoint.progress) if checkpoint else (0, None))[0]
        self._record = RunRecord(**multihost.gather(asdict(self._record))[0])
        if step >= self._stop_at:
            self._report_finished(step, progress)
            return self._run_from(checkpoint).state
        if progress:
            resume.check_ranking(self._workspace.name, self._task, progress)
        if checkpoint:
            log.info("Resuming from %s.", checkpoint.path)

        loader = with_workers(make_loader(self._task, self._config), self._config.data.workers)
        steps_per_epoch = loader.steps_per_epoch  # Opens the data, so that a mistake shows before anything compiles.
        starts_trained = bool(self._record.weights) or isinstance(self._task.pretrained, PublishedWeights)
        hooks = [*users_hooks, *self._task.hooks(), *standard_hooks(self._task, self._config, starts_trained)]
        save_settings = settings_from(SaveSettings, self._config.checkpoint)
        save = Save(self._workspace.checkpoints, hooks, save_settings) if multihost.is_first_process() else None
        writing_hooks = [PassOnReports(hooks), WritePage(self._workspace), save] if save else []
        run = self._run_from(checkpoint)
        del checkpoint  # It holds a second copy of the state.
        multihost.on_first(partial(self._announce, run))
        if loader.workers:
            log.info("Loading data in %d worker processes.", loader.workers)

        micro_batch_size = self._config.batch_size // (self._mesh.size * self._config.accumulate)
        while True:
            if progress:
                restore_progress(run, hooks, resume.without_outdated_scores(progress, self._record, self._config))
            run.ranked_after = self._record.ranked_after
            run.steps_per_epoch = self._config.steps_per_epoch or steps_per_epoch
            run.part_size = math.lcm(micro_batch_size, loader.entry_rows)
            batches = loader.batches(run.position(run.step), jax.process_index(), jax.process_count())
            try:
                with closing(feed(batches, self._steps.place)) as fed:
                    run_loop(run, self._steps, fed, [RequireOwnership(self._workspace), *hooks, *writing_hooks])
                return run.state
            except Diverging as diverging:
                if len(run.rollbacks) >= self._config.divergence.rollbacks:
                    raise Diverged(self._diagnose(run, loader, diverging)) from None
                run, progress = self._roll_back(run, diverging, save.progress_at_start if save else None)

    def _resume_point(self) -> Checkpoint | None:
        resumed = self._start.resumed
        checkpoint = self._workspace.newest_checkpoint()
        if resumed and checkpoint:
            self._record = resume.continued_record(self._record, resumed, checkpoint, self._task, self._config)
            self._workspace.checkpoints.kept_steps = self._record.kept_steps
            self._workspace.checkpoints.upload()
        return checkpoint

    def _report_finished(self, step: int, progress: Progress) -> None:
        advice = f" Pass --config.stop_at=0 to go on to step {self._config.steps}." if step < self._config.steps else ""
        log.info("%s is finished, at step %d.%s", self._workspace.name, step, advice)
        if progress["failed"]:
            log.warning("That step ended in an error. If it has no scores, get them with --mode=eval.")

    def _run_from(self, checkpoint: Checkpoint | None) -> Run:
        """Puts the checkpoint's state, or else a new one, on all devices."""
        shapes = jax.eval_shape(partial(init_state, self._plan), variable_shapes(self._task))
        check_patterns(self._config, shapes.variables)

        def state_on_host() -> TrainState:
            if checkpoint:
                return checkpoint.state(shapes)
            variables = initial_variables(self._task, self._config, self._workdir, self._start.weights)
            return run_once(partial(init_state, self._plan), variables)

        state = multihost.arrays_of_first(multihost.on_first(state_on_host), shapes)
        state = data_parallel.replicate(state, self._mesh)
        return Run(self._task, self._config, self._workspace.folder, state, int(state.step), self._stop_at)

    def _roll_back(self, run: Run, diverging: Diverging, progress_at_start: Progress | None) -> tuple[Run, Progress]:
        """Goes back past the last applied update too, which may be the one that ruined the weights."""
        checkpoint = multihost.on_first(partial(self._workspace.checkpoints.newest, before=diverging.first_step - 1))
        earlier = self._run_from(checkpoint)
        progress = multihost.gather(checkpoint.progress if checkpoint else progress_at_start)[0]
        progress["rollbacks"] = [*run.rollbacks, [run.step, earlier.step]]
        log.warning(
            "Steps %d to %d were not finite. Rolling back to step %d, with new data (rollback %d of %d).",
            diverging.first_step,
            run.step,
            earlier.step,
            len(run.rollbacks) + 1,
            self._config.divergence.rollbacks,
        )
        return earlier, progress

    def _diagnose(self, run: Run, loader: Loader, diverging: Diverging) -> str:
        """Repeats the first bad step to find its cause, writes `diagnosis.json`, and returns the error message."""

        def examine() -> str:
            log.warning("Training has diverged. Looking for the cause, which compiles once more.")
            step = diverging.first_step - 1
            with closing(loader.batches(run.position(step))) as batches:
                batch = next(batches)
            state = data_parallel.on_one_device(run.state)._replace(step=jax.numpy.int32(step))
            phase = self._task.phase(step)
            diagnosis = diagnose(self._plan, diverging.objective, state, phase, batch, loader.source, run.part_size)
            write_json(run.folder.path / "diagnosis.json", diagnosis)
            write_picture(run.folder.path / "gradient_flow.png", plot_gradient_flow(diagnosis["gradients"]))
            self._workspace.checkpoints.upload()
            return describe_diagnosis(diagnosis)

        return (
            f"Steps {diverging.first_step} to {run.step} were all skipped, after {len(run.rollbacks)} rollbacks. "
            f"{multihost.from_first(examine)}\nSee {self._workspace.name}/diagnosis.json. "
            "If the data is sound, lower optimizer.lr or raise the precision."
        )

    def _announce(self, run: Run) -> None:
        self._workspace.claim(self._config, self._record)
        params = named_leaves(run.state.variables["params"])
        overview = parameter_overview.get_parameter_overview(params, include_stats=False)
        (run.folder.path / "parameters.txt").write_text(overview + "\n", encoding="utf-8")
        log.info(
            "Training %s parameters in %s on %d x %s%s, into %s (see report.html there). The first step compiles.",
            f"{sum(leaf.size for leaf in params.values()):,}",
            resolve_precision(self._config.precision),
            self._mesh.size,
            self._mesh.devices.flat[0].device_kind,
            f" in {jax.process_count()} processes" if jax.process_count() > 1 else "",
            self._workspace.name,
        )
