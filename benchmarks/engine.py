"""What the engine adds to a bare jitted step of ResNet-18: the same network, loss and AdamW, taken in turns.

python benchmarks/engine.py --batch_size=32 --size=128
"""

import tempfile
from functools import partial
from pathlib import Path

from jaxtrain import runtime

runtime.configure()

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from measuring import reports, seconds, spread

import jaxtrain
from jaxtrain.engine.loop import Run
from jaxtrain.nn.classifier import Classifier
from jaxtrain.nn.imagenet import imagenet_normalise

BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Images in a step.")
SIZE = flags.DEFINE_integer("size", 128, "Their side.")
STEPS = flags.DEFINE_integer("steps", 5, "Steps in a turn. The engine reports once a turn.")
TURNS = flags.DEFINE_integer("turns", 20, "Timed turns of each side.")
_MODEL, _OPTIMIZER = Classifier("resnet18", 10), optax.adamw(1e-3)


@partial(jax.jit, donate_argnums=0)
def bare_step(state: tuple, batch: dict) -> tuple:
    params, statistics, moments = state

    def loss(params: dict) -> tuple:
        variables = {"params": params, **statistics}
        (logits, _), new = _MODEL.apply(variables, imagenet_normalise(batch["image"]), mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"]).mean(), new

    gradients, statistics = jax.grad(loss, has_aux=True)(params)
    changes, moments = _OPTIMIZER.update(gradients, moments, params)
    return optax.apply_updates(params, changes), statistics, moments


class TakeTurns(jaxtrain.Hook):
    """The bare step's batch is on the device already, while the engine loads its own."""

    def start(self, run: Run) -> None:
        variables = jax.tree.map(lambda x: jnp.array(np.array(x)), run.state.variables)
        self._state = (
            variables["params"],
            {"batch_stats": variables["batch_stats"]},
            _OPTIMIZER.init(variables["params"]),
        )
        self.times: list[float] = []

    def after_step(self, run: Run) -> None:
        if run.on_period(STEPS.value):
            with run.aside():
                self.times.append(seconds(partial(self._turn, jax.device_put(run.batch))) / STEPS.value)

    def _turn(self, batch: dict) -> tuple:
        for _ in range(STEPS.value):
            self._state = bare_step(self._state, batch)
        return self._state


def main(_: list[str]) -> None:
    settings: dict = {
        "batch_size": BATCH_SIZE.value,
        "data.size": SIZE.value,
        "data.generated.train": 2 * BATCH_SIZE.value,
    }
    settings |= {"steps": STEPS.value * (TURNS.value + 1), "log_every": STEPS.value, "steps_per_epoch": 1e9}
    settings |= {"eval_every": -1, "picture_every": -1, "precision": "fp32"}
    with tempfile.TemporaryDirectory() as workdir:
        jaxtrain.train(jaxtrain.load_config("classify:resnet18", settings), workdir, hooks=[bare := TakeTurns()])
        engine = [row["time/step_s"] for row in reports(Path(workdir))[1:]]
    added = 100 * (np.array(engine) / bare.times[1:] - 1)
    print(f"bare {spread(bare.times[1:])} s, engine {spread(engine)} s a step")
    print(f"added: {spread(added.tolist(), 1)} %; mean {added.mean():.1f} ± {added.std() / len(added) ** 0.5:.1f} %")


if __name__ == "__main__":
    app.run(main)
