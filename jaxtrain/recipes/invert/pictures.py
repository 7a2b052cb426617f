"""Images with what the judge makes of them."""

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.reports.drawing import captioned

_BLACK, _RED = (0, 0, 0), (210, 0, 0)


def judged(config: ConfigDict, image: np.ndarray, label: int, verdict: int) -> np.ndarray:
    """Over its class, which is red if the judge sees another."""
    return captioned(image, config.data.classes[label], _BLACK if verdict == label else _RED)
