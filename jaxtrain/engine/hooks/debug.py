"""Looking inside a run that has not failed."""

import jax

from jaxtrain.engine.diagnosis import gradient_flow, gradient_sizes, ranges
from jaxtrain.engine.loop import Hook, Run
from jaxtrain.engine.parallel.data_parallel import on_one_device
from jaxtrain.engine.step.gradients import scaled_gradient
from jaxtrain.engine.step.state import Plan, TrainState, trained_parameters
from jaxtrain.engine.step.train_step import make_context
from jaxtrain.engine.task import Batch, Params
from jaxtrain.storage.run_folder import write_json


class Debug(Hook):
    """Writes `debug/STEP.json` and pictures the gradient flow, of the new weights on the step's first micro-batch."""

    def start(self, run: Run) -> None:
        plan = Plan.from_config(run.task, run.config)

        def gradients(state: TrainState, batch: Batch, phase: object) -> dict[str, Params]:
            inputs = state.variables, batch, make_context(plan, state, batch, phase, None)
            return {
                name: scaled_gradient(objective.loss, state.objectives[name].loss_scale.value)(
                    trained_parameters(objective, state.variables), *inputs
                )[0]
                for name, objective in plan.objectives.items()
            }

        self._gradients = jax.jit(gradients, static_argnums=2)

    def after_step(self, run: Run) -> None:
        if not run.on_period(run.config.debug_every):
            return
        with run.aside():
            state, part = on_one_device(run.state), jax.tree.map(lambda x: x[: run.part_size], run.batch)
            found = self._gradients(state, part, run.task.phase(run.step - 1))
            sizes = {name: gradient_sizes(gradients) for name, gradients in found.items()}
            statistics = {"batch": ranges(run.batch), "batch_stats": ranges(state.variables.get("batch_stats", {}))}
            write_json(run.folder.path / "debug" / f"{run.step:06d}.json", statistics | {"gradients": sizes})
            run.pictures |= {f"gradient_flow/{name}": gradient_flow(own) for name, own in sizes.items()}
