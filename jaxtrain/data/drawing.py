"""Building blocks of pictures. Images are RGB uint8 (H, W, 3)."""

from collections.abc import Sequence

import cv2
import numpy as np

from jaxtrain.data.images import PALETTE, VOID

# The palette at full brightness, and repeated where it turns grey.
_COLOURS = np.resize(np.roll(PALETTE[1:22] * (255 / PALETTE[1:22].max(1, keepdims=True)), 1, axis=0), (256, 3))
_COLOURS[VOID] = 255


def overlay(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tints and outlines each object of the labels (H, W) in its own colour."""
    inside = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    opacity = (np.where(inside, 0.4, 1) * (labels > 0))[..., None]
    return (image * (1 - opacity) + _COLOURS[labels] * opacity).astype(np.uint8)


def sheet(rows: Sequence[Sequence[np.ndarray]], cell_height: int = 192) -> np.ndarray:
    """Equally many images of one shape per row, as a grid."""

    def cell(image: np.ndarray) -> np.ndarray:
        width = max(1, round(image.shape[1] * cell_height / image.shape[0]))
        resized = cv2.resize(image, (width, cell_height), interpolation=cv2.INTER_AREA)
        return np.pad(resized, ((1, 1), (1, 1), (0, 0)), constant_values=255)

    return np.vstack([np.hstack([cell(image) for image in row]) for row in rows])
