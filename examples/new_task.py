"""A whole recipe in one file: a small network learns to fit a noisy sine wave.

jaxtrain --config=new_task.py --config.optimizer.sam=0.05
"""

import flax.linen as nn
import numpy as np

import jaxtrain

MODEL = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(1)])


class NoisySine:
    """The training data. All randomness comes from `rng`, so that resuming is exact."""

    def __len__(self):
        return 1024

    def example(self, entry, rng):
        x = rng.uniform(-3, 3, 1).astype(np.float32)
        return {"x": x, "y": np.sin(x) + np.float32(rng.normal(0, 0.1))}


def loss(variables, batch, context):
    return jaxtrain.Loss(((MODEL.apply(variables, batch["x"]) - batch["y"]) ** 2).mean())


def evaluate(variables):
    """Returns the mean absolute error. The baseline always predicts 0."""
    x = np.linspace(-3, 3, 200)[:, None]
    error = float(abs(MODEL.apply(variables, x) - np.sin(x)).mean())
    return jaxtrain.Evaluation({"error": error}, baseline=float(abs(np.sin(x)).mean()), baseline_method="predicting 0")


def make_task(config):
    return jaxtrain.Task(
        init=lambda key: dict(MODEL.init(key, np.zeros((1, 1)))),
        objectives={"fit": jaxtrain.make_objective(config, loss)},
        source=NoisySine,
        evaluator=lambda: evaluate,
        metric="error",
        higher_is_better=False,
    )


def get_config(preset=""):
    config = jaxtrain.base_config()
    config.update(task=f"{__file__}:make_task", epochs=10.0, batch_size=32)
    config.optimizer.lr = 0.03
    return config.lock()
