"""Captions images with their classes."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.reports.drawing import add_caption

_BLACK = (0, 0, 0)
_RED = (210, 0, 0)


def caption_with_classes(
    images: np.ndarray, labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> list[np.ndarray]:
    """Captions each uint8 image with its label, in red if the prediction differs. Surplus labels are ignored."""
    return [
        add_caption(image, classes[label], _BLACK if prediction == label else _RED)
        for image, label, prediction in zip(images, labels, predicted, strict=False)
    ]
