"""Draws a training batch's features, and the network's output for them, as heat maps."""

import cv2
import jax
import numpy as np

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.speech.inference import Transcriber
from jaxtrain.recipes.speech.manifests import Text
from jaxtrain.reports.drawing import add_caption, tile_grid
from jaxtrain.trees import Variables

_DRAWN_UTTERANCES = 4
_TILE_SIDE = 256


def draw_batch(transcriber: Transcriber, batch: Batch, variables: Variables | None = None) -> Pictures:
    """Draws the augmented features with their texts and, given weights, a second row with the network's output."""
    batch = {name: values[:_DRAWN_UTTERANCES] for name, values in batch.items()}
    count = len(batch["labels"])
    tiles = []
    for row in range(count):
        text = transcriber.vocabulary.decode(batch["labels"][row, : batch["label_count"][row]])
        tiles.append(_heat_map(_scale_features(batch["features"][row], batch["kept"][row]), text))
    if variables:
        tiles += _draw_outputs(transcriber, variables, batch)
    return {"batch": tile_grid(tiles, count)}


def _scale_features(frames: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Scales features (T, F) to [0, 1], from their 5th percentile to their maximum. Masked cells become 0."""
    low, high = np.percentile(frames[kept], [5, 100]) if kept.any() else (0, 1)
    return np.where(kept, (frames - low) / (high - low + 1e-6), 0).clip(0, 1)


def _draw_outputs(transcriber: Transcriber, variables: Variables, batch: Batch) -> list[np.ndarray]:
    """Draws each class's probability over time, captioned with the decoded transcript."""
    outputs, lengths, _ = jax.device_get(transcriber.forward(variables, batch))
    tiles = []
    for log_probabilities, length in zip(np.nan_to_num(outputs, nan=-np.inf), lengths, strict=True):
        transcript, _ = transcriber.decode(log_probabilities[:length])
        probabilities = np.exp(log_probabilities)
        probabilities[length:] = 0
        tiles.append(_heat_map(probabilities, transcript))
    return tiles


def _heat_map(values: np.ndarray, caption: Text) -> np.ndarray:
    """Draws values (T, N) in [0, 1], with time running to the right."""
    grey = (255 * values.T[::-1]).astype(np.uint8)
    grey = cv2.resize(grey, (_TILE_SIDE, _TILE_SIDE), interpolation=cv2.INTER_NEAREST)
    rgb = cv2.applyColorMap(grey, cv2.COLORMAP_MAGMA)[..., ::-1]
    return add_caption(rgb, str(caption), side=_TILE_SIDE)
