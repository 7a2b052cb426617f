"""Input, output and truth, one frame to a row."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.deblur.predict import Restorer
from jaxtrain.reports.drawing import sheet
from jaxtrain.trees import Variables

SHOWN = 6


def side_by_side(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    return sheet(rows, int(np.clip(len(rows[0][0]), 128, 720)))


def of_batch(restorer: Restorer, variables: Variables, batch: Batch) -> Pictures:
    """Each sample's three frames are restored as a video of their own."""
    samples = zip(batch["blurry"][:SHOWN], batch["sharp"], strict=False)
    return {"frames": side_by_side([(x[1], [*restorer(variables, x)][1], sharp) for x, sharp in samples])}
