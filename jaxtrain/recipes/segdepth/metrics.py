"""Scores of labels and of depth."""

import numpy as np


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """(classes, classes), with the truth in rows. Pixels of no class are left out."""
    counted = truth < classes
    pairs = truth[counted].astype(int) * classes + predicted[counted]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


@np.errstate(invalid="ignore")
def by_class(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """NaN where there is nothing to divide by."""
    hits, true = matrix.diagonal(), matrix.sum(1)
    return {"iou": hits / (true + matrix.sum(0) - hits), "accuracy": hits / true, "share": true / matrix.sum()}


def label_scores(matrix: np.ndarray) -> dict[str, float]:
    if not matrix.any():
        return dict.fromkeys(("miou", "accuracy", "class_accuracy", "weighted_iou"), np.nan)
    each = by_class(matrix)
    return {
        "miou": float(np.nanmean(each["iou"])),
        "accuracy": float(matrix.trace() / matrix.sum()),
        "class_accuracy": float(np.nanmean(each["accuracy"])),
        "weighted_iou": float(np.nansum(each["share"] * each["iou"])),
    }


def commonest_class(matrix: np.ndarray) -> np.ndarray:
    """The matrix of always answering with it."""
    return np.outer(matrix.sum(1), np.arange(len(matrix)) == matrix.sum(1).argmax())


def abs_rel(depth: np.ndarray, truth: np.ndarray) -> float:
    """The mean relative error after the medians are made equal, since one camera cannot know the scale."""
    return float((np.abs(depth * np.median(truth) / np.median(depth) - truth) / truth).mean())
