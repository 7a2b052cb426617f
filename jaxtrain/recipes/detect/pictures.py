"""Drawing detections and training batches."""

from collections.abc import Sequence

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.detect.augment import pad_image, resize_long_side
from jaxtrain.recipes.detect.inference import Detections
from jaxtrain.reports.drawing import draw_boxes, tile_grid

MAX_PICTURES = 12
_CELL_SIDE = 320
_COLUMNS = 4


def draw_detections(config: ConfigDict, image: np.ndarray, detections: Detections) -> np.ndarray:
    """Returns the image with the detections that score at least `test.shown_from`."""
    boxes, scores, labels = detections.select(detections.scores >= config.test.shown_from)
    captions = [f"{config.data.classes[label]} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
    return draw_boxes(image, boxes, labels, captions)


def draw_contact_sheet(
    config: ConfigDict, images: Sequence[np.ndarray], detections: Sequence[Detections]
) -> np.ndarray:
    """Returns a grid of the images as thumbnails with their detections."""
    cells = []
    for image, detected in zip(images, detections, strict=False):
        scaled = detected._replace(boxes=detected.boxes * _CELL_SIDE / max(image.shape[:2]))
        thumbnail = draw_detections(config, resize_long_side(image, _CELL_SIDE), scaled)
        cells.append(pad_image(thumbnail, _CELL_SIDE, _CELL_SIDE))
    return tile_grid(cells, _COLUMNS)


def draw_training_batch(config: ConfigDict, batch: Batch) -> Pictures:
    """Returns a grid of the batch's first images with their ground-truth boxes."""
    side = max(_CELL_SIDE, config.data.size)
    cells = []
    for image, boxes, labels in zip(batch["image"][:MAX_PICTURES], batch["boxes"], batch["labels"], strict=False):
        is_valid = labels >= 0
        scaled_boxes = boxes[is_valid] * side / len(image)
        captions = [config.data.classes[label] for label in labels[is_valid]]
        cells.append(draw_boxes(cv2.resize(image, (side, side)), scaled_boxes, labels[is_valid], captions))
    return {"batch": tile_grid(cells, _COLUMNS)}
