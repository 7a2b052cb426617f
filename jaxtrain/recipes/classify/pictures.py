"""Draws images with a classifier's predictions."""

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.recipes.classify.predict import prediction_cells
from jaxtrain.reports.drawing import add_caption, tile_grid

_BLACK = (0, 0, 0)
_RED = (210, 0, 0)


def draw_predictions(
    config: ConfigDict, images: list[np.ndarray], predicted: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Draws a grid of the images, each captioned with its prediction. A wrong class is red."""
    tiles = []
    for image, prediction, target in zip(images, predicted, targets, strict=True):
        caption = " ".join(str(cell) for cell in prediction_cells(config, prediction))
        is_wrong = config.data.kind != "regression" and np.any(prediction != target)
        tiles.append(add_caption(image, caption, _RED if is_wrong else _BLACK))
    return tile_grid(tiles, columns=10)
