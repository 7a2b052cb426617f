"""A Flax NNX model as a task. The engine holds its state as plain dicts, and each function merges them back.

jaxtrain --config=nnx_task.py
"""

import jax
import numpy as np
from flax import nnx
from jax import Array
from ml_collections import ConfigDict

import jaxtrain

X = np.linspace(-3, 3, 256, dtype=np.float32)[:, None]


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.hidden = nnx.Linear(1, 32, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x: Array, train: bool) -> Array:
        return self.head(nnx.tanh(self.norm(self.hidden(x), use_running_average=not train)))


def variables_of(network: Network) -> jaxtrain.Variables:
    kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
    return {collection: nnx.to_pure_dict(nnx.state(network, kind)) for collection, kind in kinds.items()}


def network_of(variables: jaxtrain.Variables) -> Network:
    graph, state = nnx.split(nnx.eval_shape(lambda: Network(nnx.Rngs(0))))
    for values in variables.values():
        nnx.replace_by_pure_dict(state, values)
    return nnx.merge(graph, state)


def loss(variables: jaxtrain.Variables, batch: jaxtrain.Batch, context: jaxtrain.Context) -> jaxtrain.Loss:
    network = network_of(variables)
    error = ((network(batch["x"], train=True) - batch["y"]) ** 2).mean()
    return jaxtrain.Loss(error, mutable={"batch_stats": variables_of(network)["batch_stats"]})


def evaluate(variables: jaxtrain.Variables) -> jaxtrain.Evaluation:
    x = jax.numpy.asarray(X[:-1] + 0.01)
    error = float(abs(network_of(variables)(x, train=False) - np.sin(x)).mean())
    return jaxtrain.Evaluation({"error": error}, float(abs(np.sin(x)).mean()), baseline_method="predicting 0")


def make_task(config: ConfigDict) -> jaxtrain.Task:
    return jaxtrain.Task(
        init=lambda key: variables_of(Network(nnx.Rngs(key))),
        objectives={"fit": jaxtrain.make_objective(config, loss)},
        source=lambda: [{"x": x, "y": np.sin(x)} for x in X],
        evaluator=lambda: evaluate,
        metric="error",
        higher_is_better=False,
    )


def get_config(preset: str = "") -> ConfigDict:
    config = jaxtrain.base_config()
    config.update(task=f"{__file__}:make_task", steps=300, batch_size=128)
    config.optimizer.lr = 0.03
    return config.lock()
