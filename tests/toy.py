"""A recipe small enough to compile at once, for tests of the engine. It is also a config file."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxtrain

WEIGHTS = np.array([1.0, -2.0, 0.5], np.float32)


class Points:
    def __len__(self):
        return 10

    def example(self, entry, rng):
        x = rng.standard_normal(3).astype(np.float32)
        return {"x": x, "y": x @ WEIGHTS, "entry": np.int32(entry)}


def init(key):
    layers = {"hidden": {"kernel": jax.random.normal(key, (3, 3))}, "out": {"kernel": jnp.ones((3, 1))}}
    return {"params": layers, "stats": {"mean": jnp.zeros(3)}}


def forward(variables, x):
    return (x @ variables["params"]["hidden"]["kernel"] @ variables["params"]["out"]["kernel"])[:, 0]


def loss(variables, batch, context):
    noise = 0.1 * jax.vmap(lambda key: jax.random.normal(key, (3,)))(context.keys)
    errors = (forward(variables, batch["x"] + noise) - batch["y"]) ** 2
    mean = 0.9 * variables["stats"]["mean"] + 0.1 * batch["x"].mean(0)
    return jaxtrain.Loss(errors.mean(), {"entry": batch["entry"].mean()}, {"stats": {"mean": mean}})


def evaluate(variables):
    error = float(np.mean((forward(jax.device_get(variables), np.eye(3)) - WEIGHTS) ** 2))
    return jaxtrain.Evaluation({"error": error}, baseline=float(np.mean(WEIGHTS**2)))


def make_task(config):
    return jaxtrain.Task(
        init=init,
        objectives={"fit": jaxtrain.make_objective(config, loss, paused={"late": ["out.*"]})},
        phase=lambda step: "early" if step < config.steps // 2 else "late",
        source=Points,
        evaluator=lambda: evaluate,
        metric="error",
        higher_is_better=False,
        pictures=lambda variables, batch: {"blank": np.zeros((4, 4, 3), np.uint8)},
    )


def get_config(preset=""):
    config = jaxtrain.base_config()
    config.update(task="tests.toy:make_task", steps=20, log_every=4)
    config.optimizer.update(lr=0.1, clip=5.0, weight_decay=0.01)
    config.checkpoint.update(every=5, keep=2)
    config.ema.ratio = 0.2
    return config.lock()


def config(**overrides):
    """Double underscores in a key stand for dots."""
    return jaxtrain.load_config(__file__, {key.replace("__", "."): value for key, value in overrides.items()})
