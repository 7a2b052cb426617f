"""Everything from Python, as in a notebook: a grain data set, a frozen layer, a sweep, evaluation and prediction.

python notebook.py
"""

import flax.linen as nn
import grain
import numpy as np
from jax import Array
from ml_collections import ConfigDict

import jaxtrain

X = np.linspace(-3, 3, 256, dtype=np.float32)[:, None]
DATA = grain.MapDataset.source(list(X)).map(lambda x: {"x": x, "y": np.sin(x)})


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = nn.tanh(nn.Dense(64, bias_init=nn.initializers.normal(1), name="features")(x))
        x = nn.Dropout(0.5, deterministic=not train, name="features_dropout")(x)
        return nn.Dense(1, name="head")(x)


def loss(variables: jaxtrain.Variables, batch: jaxtrain.Batch, context: jaxtrain.Context) -> jaxtrain.Loss:
    predicted = Network().apply(variables, batch["x"], train=True, rngs={"dropout": context.keys[0]})
    return jaxtrain.Loss(((predicted - batch["y"]) ** 2).mean())


def evaluate(variables: jaxtrain.Variables) -> jaxtrain.Evaluation:
    x = X[:-1] + 0.01
    return jaxtrain.Evaluation({"error": float(abs(Network().apply(variables, x, train=False) - np.sin(x)).mean())})


def predict(variables: jaxtrain.Variables, request: jaxtrain.Request) -> None:
    np.save(request.output / "y.npy", np.asarray(Network().apply(variables, X, train=False)))


def make_task(config: ConfigDict) -> jaxtrain.Task:
    return jaxtrain.Task(
        init=lambda key: dict(Network().init(key, X, train=False)),
        objectives={"fit": jaxtrain.make_objective(config, loss)},
        source=lambda: DATA,
        evaluator=lambda: evaluate,
        metric="error",
        higher_is_better=False,
        predict=predict,
    )


config = jaxtrain.base_config()
config.update(steps=300, batch_size=32, eval_every=100)
config.optimizer.frozen = ["features*"]  # This also switches off the dropout whose name matches.
for lr in (0.001, 0.05):
    config.optimizer.lr = lr
    jaxtrain.train(config, f"runs/lr{lr}", task=make_task)
jaxtrain.predict("runs/lr0.05", task=make_task, output="predicted")
print(jaxtrain.evaluate("runs/lr0.05", task=make_task).scores["error"])
