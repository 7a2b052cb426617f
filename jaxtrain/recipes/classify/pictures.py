"""What a classifier makes of some images."""

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.recipes.classify.predict import cells
from jaxtrain.reports.drawing import captioned, grid

SHOWN = 40
_BLACK, _RED = (0, 0, 0), (210, 0, 0)


def labelled_sheet(
    config: ConfigDict, images: list[np.ndarray], predicted: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Each image over its prediction, which is red if it is the wrong class."""
    shown = []
    for image, said, truth in zip(images, predicted, targets, strict=True):
        wrong = config.data.kind != "regression" and np.any(said != truth)
        shown.append(captioned(image, " ".join(map(str, cells(config, said))), _RED if wrong else _BLACK))
    return grid(shown, columns=10)
