"""Times the training step of any config, in the command line's own loop.

python benchmarks/recipes.py classify invert invert:reconstruct
"""

import tempfile
from functools import partial
from pathlib import Path

from jaxtrain import runtime

runtime.configure()

import jax
import numpy as np
from absl import app, flags
from measuring import command, flops, matmul_rate, reports, spread

from jaxtrain import Plan, init_state, load_config, train_step
from jaxtrain.engine.build import build, make_loader
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.engine.step.precision import compute_dtype

SETTINGS = flags.DEFINE_multi_string("set", [], "KEY=VALUE for every config.")


def main(arguments: list[str]) -> None:
    overrides = {"steps": "45", "log_every": "5", "eval_every": "-1", "picture_every": "-1", "steps_per_epoch": "1e9"}
    overrides |= dict(setting.split("=", 1) for setting in SETTINGS.value)
    for spec in arguments[1:]:
        with tempfile.TemporaryDirectory() as workdir:
            settings = [f"--config.{key}={value}" for key, value in overrides.items()]
            command([f"--config={spec}", f"--workdir={workdir}", *settings], Path(workdir, "metrics.jsonl"))
            rows = reports(Path(workdir))[1:]
        task, config = build(load_config(spec, overrides))
        plan, batch = Plan.from_config(task, config), next(make_loader(task, config).batches()).arrays
        state = jax.eval_shape(partial(init_state, plan), variable_shapes(task))
        work = flops(partial(train_step, plan, phase=task.phase(0)), state, batch) / jax.device_count()
        times, rate = [row["time/step_s"] for row in rows], matmul_rate(compute_dtype(config.precision))
        print(
            f"{spec}: {spread(times)} s a step, peak {rows[-1]['memory/peak_gb']:.2f} GB; {work / 1e9:.1f} GFLOP, "
            f"{work / np.median(times) / rate:.0%} of a matrix product's {rate / 1e9:.0f} GFLOP/s"
        )


if __name__ == "__main__":
    app.run(main)
