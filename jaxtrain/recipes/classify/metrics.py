"""Scores over a whole split.

Predictions and targets have the same shape: class indices (N,), or multi-label indicators or regressed values (N, K).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.code import load_function

REGRESSION_METRICS = ("mae", "rmse")  # Lower is better.
_CLASSIFICATION_METRICS = ("accuracy", "macro_f1")  # Higher is better.


def to_predictions(kind: str, outputs: Any) -> Any:
    """Converts a network's outputs (N, K), a NumPy or a JAX array, to predictions in the form of the targets."""
    if kind == "multiclass":
        return outputs.argmax(-1).astype(np.int32)
    if kind == "binary":
        return (outputs[:, 0] > 0).astype(np.int32)
    if kind == "multilabel":
        return (outputs > 0).astype(np.float32)
    return outputs


def accuracy(predicted: Any, targets: Any) -> Any:
    """Returns the fraction of examples that are right. A multi-label example must have every label right."""
    return (predicted == targets).reshape(len(targets), -1).all(1).mean()


def class_counts(predicted: np.ndarray, targets: np.ndarray, class_count: int = 0) -> np.ndarray:
    """Returns the counts (3, K) of each class's true positives, predictions and targets."""
    if targets.ndim == 2:
        return np.stack([(indicators > 0.5).sum(0) for indicators in (predicted * targets, predicted, targets)])
    class_count = max(class_count, predicted.max() + 1, targets.max() + 1)
    correct = targets[predicted == targets]
    return np.stack([np.bincount(labels, minlength=class_count) for labels in (correct, predicted, targets)])


def macro_f1(predicted: np.ndarray, targets: np.ndarray) -> float:
    """Returns the mean F1 of the classes that occur among the targets or the predictions."""
    true_positives, predicted_counts, target_counts = class_counts(predicted, targets)
    occurrences = predicted_counts + target_counts
    f1 = 2 * true_positives / occurrences.clip(1)
    return f1.sum() / max(np.count_nonzero(occurrences), 1)


def rounded_ratio(part: float, whole: float) -> float:
    """Returns part / whole to three decimals, or 0 if `whole` is 0."""
    return round(float(part / whole), 3) if whole else 0.0


_METRICS: dict[str, Callable] = {
    "accuracy": accuracy,
    "macro_f1": macro_f1,
    "mae": lambda predicted, targets: np.abs(predicted - targets).mean(),
    "rmse": lambda predicted, targets: np.sqrt(np.square(predicted - targets).mean()),
}


def load_metrics(config: ConfigDict) -> dict[str, Callable]:
    """Returns the functions of `test.metrics` by name. The first one decides which checkpoint is best."""
    defaults = REGRESSION_METRICS if config.data.kind == "regression" else _CLASSIFICATION_METRICS
    names = config.test.metrics or defaults
    return {name.rpartition(":")[2]: load_function("test.metrics", name, _METRICS) for name in names}


def compute_scores(config: ConfigDict, predicted: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    return {name: float(metric(predicted, targets)) for name, metric in load_metrics(config).items()}


def baseline_predictions(kind: str, targets: np.ndarray) -> np.ndarray:
    """Returns predictions that ignore the image: the most common target or, in regression, the median."""
    if kind == "regression":
        return np.broadcast_to(np.median(targets, 0), targets.shape)
    values, counts = np.unique(targets, axis=0, return_counts=True)
    return np.broadcast_to(values[counts.argmax()], targets.shape)
