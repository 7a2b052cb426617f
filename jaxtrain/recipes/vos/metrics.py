"""The DAVIS scores (Perazzi et al., 2016): region similarity J and boundary accuracy F."""

import math
from collections.abc import Iterable, Mapping

import cv2
import numpy as np

from jaxtrain.engine.task import Evaluation

_BOUNDARY_TOLERANCE = 0.008  # Of the diagonal.


def region_similarity(truth: np.ndarray, predicted: np.ndarray) -> float:
    """J of two boolean masks (H, W): intersection over union."""
    union = np.count_nonzero(truth | predicted)
    return np.count_nonzero(truth & predicted) / union if union else 1.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, ((0, 1), (0, 1)), mode="edge")
    return (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])


def boundary_accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    """F of two boolean masks (H, W): the harmonic mean of how much of each boundary lies near the other."""
    radius, window = math.ceil(_BOUNDARY_TOLERANCE * math.hypot(*truth.shape)), _around(truth | predicted)
    true_edge, predicted_edge = _boundary(truth[window]), _boundary(predicted[window])
    if not (true_edge.any() and predicted_edge.any()):
        return float(true_edge.any() == predicted_edge.any())
    precision, recall = _share_near(predicted_edge, true_edge, radius), _share_near(true_edge, predicted_edge, radius)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _around(mask: np.ndarray) -> tuple[slice, slice]:
    """Returns the mask's bounding box, with the margin of one pixel that its boundary needs."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]


def _share_near(edge: np.ndarray, other: np.ndarray, radius: int) -> float:
    """A distance transform takes time in proportion to the area, where dilating by a disk takes the area squared."""
    distances = cv2.distanceTransform((~other).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return float((distances[edge] ** 2 < radius**2 + 0.5).mean())


def frame_scores(truth: np.ndarray, predicted: np.ndarray, objects: Iterable[int]) -> np.ndarray:
    """(objects, 2): J and F of each object in two label maps (H, W). Void counts as background."""
    masks = ((truth == label, predicted == label) for label in objects)
    return np.array([(region_similarity(*pair), boundary_accuracy(*pair)) for pair in masks])


def statistics(values: np.ndarray) -> tuple[float, float, float]:
    """Of one object's scores (frames,): the mean, the share above 0.5, and the first quarter's lead over the last."""
    edges = np.floor(np.arange(5) * (len(values) - 1) / 4 + 0.5).astype(int)
    decay = values[edges[0] : edges[1] + 1].mean() - values[edges[3] : edges[4] + 1].mean()
    return float(values.mean()), float((values > 0.5).mean()), float(decay)


def summarise(objects: Mapping[str, np.ndarray]) -> Evaluation:
    """From each object's J and F per frame, (frames, 2), to the means over objects."""
    per_object = {
        name: {
            measure + suffix: value
            for measure, values in zip("JF", scores.T, strict=True)
            for suffix, value in zip(("", "_recall", "_decay"), statistics(values), strict=True)
        }
        for name, scores in objects.items()
    }
    means = {key: float(np.mean([row[key] for row in per_object.values()])) for key in next(iter(per_object.values()))}
    j, f = means.pop("J"), means.pop("F")
    cases = [{"object": name, "J&F": (x["J"] + x["F"]) / 2, "J": x["J"], "F": x["F"]} for name, x in per_object.items()]
    return Evaluation({"J&F": (j + f) / 2, "J": j, "F": f}, details=means | {"per_object": per_object}, cases=cases)
