"""Segmentation scores from a confusion matrix, and the relative error of depth."""

import numpy as np


def confusion_matrix(true_labels: np.ndarray, predicted_labels: np.ndarray, class_count: int) -> np.ndarray:
    """Returns pixel counts (C, C), with a row for each true class. Ignored pixels are left out."""
    is_labelled = true_labels < class_count
    cells = true_labels[is_labelled].astype(int) * class_count + predicted_labels[is_labelled]
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


@np.errstate(invalid="ignore")
def per_class_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each class's IoU, accuracy and share of the pixels, as (C,). A score of 0 / 0 is NaN."""
    correct = confusion.diagonal()
    true_counts = confusion.sum(1)
    predicted_counts = confusion.sum(0)
    return {
        "iou": correct / (true_counts + predicted_counts - correct),
        "accuracy": correct / true_counts,
        "share": true_counts / confusion.sum(),
    }


def segmentation_scores(confusion: np.ndarray) -> dict[str, float]:
    """Returns the mean IoU, the pixel accuracy, the mean class accuracy and the frequency-weighted IoU."""
    if not confusion.any():
        return dict.fromkeys(("miou", "accuracy", "class_accuracy", "weighted_iou"), np.nan)
    per_class = per_class_scores(confusion)
    return {
        "miou": float(np.nanmean(per_class["iou"])),
        "accuracy": float(confusion.trace() / confusion.sum()),
        "class_accuracy": float(np.nanmean(per_class["accuracy"])),
        "weighted_iou": float(np.nansum(per_class["share"] * per_class["iou"])),
    }


def majority_class_confusion(confusion: np.ndarray) -> np.ndarray:
    """Returns the confusion matrix of predicting the most frequent class everywhere."""
    true_counts = confusion.sum(1)
    is_majority = np.arange(len(confusion)) == true_counts.argmax()
    return np.outer(true_counts, is_majority)


def depth_scores(depth: np.ndarray, true_depth: np.ndarray) -> dict[str, float]:
    """Returns the absolute relative error of a depth map (H, W), and that of a constant depth."""
    return {"abs_rel": _abs_rel(depth, true_depth), "constant_abs_rel": _abs_rel(np.ones(1), true_depth)}


def _abs_rel(depth: np.ndarray, true_depth: np.ndarray) -> float:
    # Monocular depth has no absolute scale, so its median is first matched to the ground truth's.
    scaled_depth = depth * np.median(true_depth) / np.median(depth)
    return float((np.abs(scaled_depth - true_depth) / true_depth).mean())
