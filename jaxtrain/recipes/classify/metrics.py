"""Scores of all of a split's predictions. Both they and the targets are class numbers (N,), or (N, K)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function

ERRORS = ("mae", "rmse")  # Of regression. They should fall, and the others rise.


def decide(kind: str, outputs: Any) -> Any:
    """From a network's outputs (N, K) to predictions in the form of the targets."""
    if kind == "multiclass":
        return outputs.argmax(-1).astype(np.int32)
    if kind == "binary":
        return (outputs[:, 0] > 0).astype(np.int32)
    return (outputs > 0).astype(np.float32) if kind == "multilabel" else outputs


def accuracy(predicted: Any, targets: Any) -> Any:
    """Of several labels, all must be right."""
    return (predicted == targets).reshape(len(targets), -1).all(1).mean()


def class_counts(predicted: np.ndarray, targets: np.ndarray, classes: int = 0) -> np.ndarray:
    """(3, K): how often each class was rightly predicted, predicted, and true."""
    if targets.ndim == 2:
        return np.stack([(x > 0.5).sum(0) for x in (predicted * targets, predicted, targets)])
    classes = max(classes, predicted.max() + 1, targets.max() + 1)
    return np.stack([np.bincount(x, minlength=classes) for x in (targets[predicted == targets], predicted, targets)])


def macro_f1(predicted: np.ndarray, targets: np.ndarray) -> float:
    """Over the classes that occur or were predicted."""
    right, found, true = class_counts(predicted, targets)
    return (2 * right / (found + true).clip(1)).sum() / max(np.count_nonzero(found + true), 1)


def ratio(part: float, whole: float) -> float:
    return round(float(part / whole), 3) if whole else 0.0


_METRICS: dict[str, Callable] = {
    "accuracy": accuracy,
    "macro_f1": macro_f1,
    "mae": lambda predicted, targets: np.abs(predicted - targets).mean(),
    "rmse": lambda predicted, targets: np.sqrt(np.square(predicted - targets).mean()),
}


def chosen_metrics(config: ConfigDict) -> dict[str, Callable]:
    """The first decides which checkpoint is best."""
    names = config.test.metrics or (ERRORS if config.data.kind == "regression" else ("accuracy", "macro_f1"))
    return {name.rpartition(":")[2]: load_function("test.metrics", name, _METRICS) for name in names}


def scores(config: ConfigDict, predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    return {name: float(metric(predicted, targets)) for name, metric in chosen_metrics(config).items()}


def best_constant(kind: str, targets: np.ndarray) -> np.ndarray:
    """Predictions that ignore the image: the commonest target, or in regression the median."""
    if kind == "regression":
        return np.broadcast_to(np.median(targets, 0), targets.shape)
    values, counts = np.unique(targets, axis=0, return_counts=True)
    return np.broadcast_to(values[counts.argmax()], targets.shape)
