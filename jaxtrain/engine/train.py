"""Setting up a run, new or resumed, and handing it to the loop."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import jax
from clu import parameter_overview
from ml_collections import ConfigDict

from jaxtrain.data.loader import batches
from jaxtrain.engine import devices
from jaxtrain.engine.checkpoint import read_checkpoint, saved_steps
from jaxtrain.engine.checks import check_resume
from jaxtrain.engine.hooks.evaluate import DrawBatch, Evaluate
from jaxtrain.engine.hooks.measure import Measure
from jaxtrain.engine.hooks.report import ProgressBar, WriteReports
from jaxtrain.engine.hooks.save import Save, by_name
from jaxtrain.engine.hooks.signals import StopOnSignal
from jaxtrain.engine.loop import Hook, Run, run_loop
from jaxtrain.engine.precision import resolve_precision
from jaxtrain.engine.run_folder import RunFolder
from jaxtrain.engine.state import Plan, TrainState, init_state
from jaxtrain.engine.task import Task, Variables
from jaxtrain.errors import NothingToScore, require_writable
from jaxtrain.trees import named_leaves

log = logging.getLogger(__name__)


def variable_shapes(task: Task) -> Variables:
    """Traces `init` without compiling it."""
    return jax.eval_shape(lambda: task.init(jax.random.key(0)))


def train(
    task: Task, config: ConfigDict, folder: RunFolder, initial: Callable[[], Variables], hooks: Sequence[Hook] = ()
) -> TrainState:
    """Trains from the folder's latest checkpoint or, if it has none, from the `initial` variables."""
    require_writable("--workdir", folder.path)
    plan, mesh = Plan.from_config(task, config), devices.all_devices()
    devices.require_divisible(config.batch_size, config.accumulate, mesh)
    steps = devices.parallel_steps(plan, mesh, config.parallel)
    stop_at = min(config.stop_at or config.steps, config.steps)

    step, checkpoint = max(saved_steps(folder.checkpoints), default=0), None
    if step:
        check_resume(folder, config)
        checkpoint = read_checkpoint(folder.checkpoints / str(step))
        state = checkpoint.state(jax.eval_shape(partial(init_state, plan), variable_shapes(task)))
        if step >= stop_at:
            more = f" Pass --config.stop_at=0 to go on to step {config.steps}." if step < config.steps else ""
            log.info("%s is finished, at step %d.%s", folder.path, step, more)
            return state
        log.info("Resuming from %s.", checkpoint.path)
    source, hooks = task.source(), _all_hooks(task, config, hooks)
    if checkpoint is None:
        state = jax.jit(partial(init_state, plan))(initial())

    run = Run(task, config, folder, devices.replicate(state, mesh), step, stop_at)
    if checkpoint is not None:
        run.best_step = checkpoint.progress["best_step"]
        for name, hook in by_name(hooks).items():
            if name in checkpoint.progress["hooks"]:
                hook.restore(checkpoint.progress["hooks"][name])
    del state, checkpoint
    _announce(run, mesh)
    with closing(batches(source, config.seed, config.batch_size, step, config.data.threads)) as stream:
        run_loop(run, steps, stream, [*hooks, Save(hooks)])
    return run.state


def _all_hooks(task: Task, config: ConfigDict, extra: Sequence[Hook]) -> list[Hook]:
    try:
        evaluate = [Evaluate(task.evaluator())] if task.evaluator and config.eval_every >= 0 else []
    except NothingToScore as reason:
        log.warning("This run will not be evaluated. %s", reason)
        evaluate = []
    draw = [DrawBatch(task.pictures)] if task.pictures else []
    return [*extra, *evaluate, *draw, Measure(), WriteReports(), ProgressBar(), StopOnSignal()]


def _announce(run: Run, mesh: jax.sharding.Mesh) -> None:
    run.folder.write_config(run.config)
    params = named_leaves(run.state.variables["params"])
    overview = parameter_overview.get_parameter_overview(params, include_stats=False)
    (run.folder.path / "parameters.txt").write_text(overview + "\n", encoding="utf-8")
    log.info(
        "Training %s parameters in %s on %d x %s, into %s. The first step compiles.",
        f"{parameter_overview.count_parameters(params):,}",
        resolve_precision(run.config.precision),
        mesh.size,
        mesh.devices.flat[0].device_kind,
        run.folder.path,
    )
