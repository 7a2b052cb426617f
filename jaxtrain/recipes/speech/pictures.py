"""What the network hears, and what it makes of it."""

import cv2
import jax
import numpy as np

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.speech.inference import Listener
from jaxtrain.reports.drawing import captioned, grid
from jaxtrain.trees import Variables

_SHOWN, _SIDE = 4, 256


def _heat(values: np.ndarray, text: object) -> np.ndarray:
    """(T, N) from 0 to 1, with time to the right."""
    shades = cv2.resize((255 * values.T[::-1]).astype(np.uint8), (_SIDE, _SIDE), interpolation=cv2.INTER_NEAREST)
    return captioned(cv2.applyColorMap(shades, cv2.COLORMAP_MAGMA)[..., ::-1], str(text), side=_SIDE)


def training_batch(listener: Listener, batch: Batch, variables: Variables | None = None) -> Pictures:
    """The augmented features over their texts and, with weights, each class's probability over what was heard."""
    batch, cells = {name: x[:_SHOWN] for name, x in batch.items()}, []
    for frames, kept, labels, count in zip(
        *(batch[x] for x in ("features", "kept", "labels", "label_count")), strict=True
    ):
        low, high = np.percentile(frames[kept], [5, 100]) if kept.any() else (0, 1)
        shades = np.where(kept, (frames - low) / (high - low + 1e-6), 0).clip(0, 1)
        cells.append(_heat(shades, listener.vocabulary.decode(labels[:count])))
    if variables:
        outputs, lengths, _ = jax.device_get(listener.forward(variables, batch))
        for x, length in zip(np.nan_to_num(outputs, nan=-np.inf), lengths, strict=True):
            cells.append(_heat(np.exp(x) * (np.arange(len(x)) < length)[:, None], listener.transcript(x[:length])[0]))
    return {"batch": grid(cells, len(batch["labels"]))}
