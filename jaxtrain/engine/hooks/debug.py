"""Statistics of the batch, the gradients and BatchNorm, for debugging a run that has not failed."""

from collections.abc import Hashable
from functools import partial

import jax

from jaxtrain.engine.diagnosis import gradient_statistics, plot_gradient_flow, value_ranges
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel.data_parallel import on_one_device
from jaxtrain.engine.step.gradients import scaled_gradient
from jaxtrain.engine.step.state import Plan, TrainState, trained_parameters
from jaxtrain.engine.step.train_step import make_context
from jaxtrain.engine.task import Batch, Params
from jaxtrain.storage.run_folder import write_json


def _gradients_by_objective(plan: Plan, state: TrainState, batch: Batch, phase: Hashable) -> dict[str, Params]:
    context = make_context(plan, state, batch, phase, None)
    gradients = {}
    for name, objective in plan.objectives.items():
        gradient = scaled_gradient(objective.loss, state.objectives[name].loss_scale.value)
        gradients[name], _ = gradient(trained_parameters(objective, state.variables), state.variables, batch, context)
    return gradients


class Debug(Hook):
    """Writes `debug/STEP.json` and plots the gradient flow, for the new weights on the step's first micro-batch."""

    def __init__(self, every: int):
        self._every = every

    def start(self, run: Run) -> None:
        plan = Plan.from_config(run.task, run.config)
        self._gradients = jax.jit(partial(_gradients_by_objective, plan), static_argnames="phase")

    def after_step(self, run: Run) -> None:
        if not run.on_period(self._every):
            return
        with run.aside():
            state = on_one_device(run.state)
            micro_batch = jax.tree.map(lambda x: x[: run.part_size], run.batch)
            gradients = self._gradients(state, micro_batch, phase=run.task.phase(run.step - 1))
            statistics = {name: gradient_statistics(gradients[name]) for name in gradients}
            content = {
                "batch": value_ranges(run.batch),
                "batch_stats": value_ranges(state.variables.get("batch_stats", {})),
                "gradients": statistics,
            }
            write_json(run.folder.path / "debug" / f"{run.step:06d}.json", content)
            run.pictures |= {f"gradient_flow/{name}": plot_gradient_flow(statistics[name]) for name in statistics}
