"""Pictures of input, output and target, with one frame in each row."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.deblur.predict import Restorer
from jaxtrain.reports.drawing import tile_rows
from jaxtrain.trees import Variables

MAX_SHOWN = 6


def draw_rows(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Returns one picture of rows of uint8 frames (H, W, 3), scaled only if they are very small or very large."""
    frame_height = len(rows[0][0])
    return tile_rows(rows, int(np.clip(frame_height, 128, 720)))


def draw_batch(restorer: Restorer, variables: Variables, batch: Batch) -> Pictures:
    """Restores each sample's three frames as a video of their own, and draws the middle one."""
    rows = []
    for blurry, sharp in zip(batch["blurry"][:MAX_SHOWN], batch["sharp"][:MAX_SHOWN], strict=True):
        outputs = list(restorer(variables, blurry))
        rows.append((blurry[1], outputs[1], sharp))
    return {"frames": draw_rows(rows)}
