"""Truth above, prediction below."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.reports.drawing import overlay_masks, tile_rows
from jaxtrain.trees import Variables


def comparison(
    frames: Sequence[np.ndarray], truth: Sequence[np.ndarray], predicted: Sequence[np.ndarray]
) -> np.ndarray:
    return tile_rows(
        [[overlay_masks(*pair) for pair in zip(frames, labels, strict=True)] for labels in (truth, predicted)]
    )


def training_clip(make_tracker: Callable[..., Tracker], variables: Variables, batch: Batch) -> Pictures:
    """The clip of the batch that has the most objects."""
    index = batch["object_count"].argmax()
    frames, truth, tracker = batch["frames"][index], batch["labels"][index], make_tracker(variables)
    predicted = [tracker.track(frame, None if time else truth[0]) for time, frame in enumerate(frames)]
    return {"clip": comparison(frames, truth, predicted)}
