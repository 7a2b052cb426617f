"""Images with their boxes."""

from collections.abc import Sequence

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.detect.augment import fitted, padded
from jaxtrain.recipes.detect.inference import Detections
from jaxtrain.reports.drawing import grid, with_boxes

SHOWN = 12
_SIDE, _COLUMNS = 320, 4


def drawn(config: ConfigDict, image: np.ndarray, found: Detections) -> np.ndarray:
    """Those that score at least `test.shown_from`."""
    boxes, scores, labels = found.only(found.scores >= config.test.shown_from)
    texts = [f"{config.data.classes[label]} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
    return with_boxes(image, boxes, labels, texts)


def contact_sheet(config: ConfigDict, images: Sequence[np.ndarray], found: Sequence[Detections]) -> np.ndarray:
    cells = [
        drawn(config, fitted(image, _SIDE), ours._replace(boxes=ours.boxes * _SIDE / max(image.shape[:2])))
        for image, ours in zip(images, found, strict=False)
    ]
    return grid([padded(cell, _SIDE, _SIDE) for cell in cells], _COLUMNS)


def training_batch(config: ConfigDict, batch: Batch) -> Pictures:
    cells, side = [], max(_SIDE, config.data.size)
    for image, boxes, labels in zip(batch["image"][:SHOWN], batch["boxes"], batch["labels"], strict=False):
        boxes, labels = boxes[labels >= 0] * side / len(image), labels[labels >= 0]
        cells.append(
            with_boxes(cv2.resize(image, (side, side)), boxes, labels, [config.data.classes[x] for x in labels])
        )
    return {"batch": grid(cells, _COLUMNS)}
