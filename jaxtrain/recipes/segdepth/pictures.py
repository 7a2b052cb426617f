"""Pictures of labels, disparity and mixing, with one image in each row."""

from collections.abc import Sequence
from functools import partial

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.data.masks import VISIBLE_PALETTE
from jaxtrain.engine.task import Batch, Context, Pictures
from jaxtrain.recipes.segdepth.inference import Prediction
from jaxtrain.recipes.segdepth.layouts import ImageRecord
from jaxtrain.recipes.segdepth.model import run_inference
from jaxtrain.recipes.segdepth.objective import LossSettings, MixedBatch, mix_batch, teacher_pseudo_labels
from jaxtrain.reports.drawing import tile_rows
from jaxtrain.trees import Variables

PALETTE = np.roll(VISIBLE_PALETTE, -1, 0)  # The roll moves black from class 0 to VOID.


class BatchPictures:
    """Draws training batches."""

    def __init__(self, settings: LossSettings, max_rows: int):
        self._class_count = settings.model.class_count
        self._max_rows = max(max_rows, 1)
        self._mix = jax.jit(partial(_mix_without_teacher, settings))

    def preview(self, batch: Batch) -> Pictures:
        """Draws each stream's images, with their labels and stored disparity."""
        return {stream: self._draw_samples(samples) for stream, samples in batch.items()}

    def __call__(self, variables: Variables, batch: Batch) -> Pictures:
        """Draws the first stream, and the second stream's mixed images with their masks, labels and disparity."""
        pictures = {"first": self._draw_samples(batch["first"])}
        if "second" in batch:
            mixed = jax.device_get(self._mix(variables, batch["second"]))
            pictures["mixing"] = self._draw_mixed(mixed)
        return pictures

    def _draw_samples(self, samples: Batch) -> np.ndarray:
        columns = [np.asarray(samples["image"])]
        if "labels" in samples:
            columns.append(_colour_labels(samples["labels"], self._class_count))
        if "disparity" in samples:
            columns.append(np.stack([_colour_disparity(disparity) for disparity in samples["disparity"]]))
        return self._draw_columns(columns)

    def _draw_mixed(self, mixed: MixedBatch) -> np.ndarray:
        columns = [
            _to_uint8(np.asarray(mixed.images)),
            _to_uint8(np.asarray(mixed.mask)[..., None].repeat(3, -1)),
            _colour_labels(np.asarray(mixed.targets.labels), self._class_count),
        ]
        if mixed.disparity is not None:
            columns.append(np.stack([_colour_disparity(disparity) for disparity in np.asarray(mixed.disparity)]))
        return self._draw_columns(columns)

    def _draw_columns(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        rows = list(zip(*columns, strict=True))
        return tile_rows(rows[: self._max_rows])


def draw_prediction(prediction: Prediction, class_count: int) -> list[np.ndarray]:
    """Returns an RGB image of the labels and one of the depth, where the prediction has them."""
    images = []
    if prediction.labels is not None:
        images.append(_colour_labels(prediction.labels, class_count))
    if prediction.depth is not None:
        images.append(_colour_disparity(1 / prediction.depth))
    return images


def draw_evaluation_row(
    record: ImageRecord, true_labels: np.ndarray | None, prediction: Prediction, class_count: int, size: Sequence[int]
) -> list[np.ndarray]:
    """Returns RGB cells at `size`: the image, its ground truth, and the prediction."""
    true_depth = record.read_depth() if record.read_depth and prediction.depth is not None else None
    cells = [
        record.read_frame(0),
        *draw_prediction(Prediction(true_labels, true_depth), class_count),
        *draw_prediction(prediction, class_count),
    ]
    return [cv2.resize(cell, size[::-1], interpolation=cv2.INTER_AREA) for cell in cells]


def _mix_without_teacher(settings: LossSettings, variables: Variables, samples: Batch) -> MixedBatch:
    """Mixes a batch as training does, but with fixed keys, and with the given variables in the teacher's place."""
    keys = jax.random.split(jax.random.key(0), len(samples["image"]))
    context = Context(jnp.int32(0), keys, shared_key=jax.random.key(1))
    outputs = None
    if settings.mix.online_depth:
        outputs, _ = run_inference(settings.model, variables, samples["image"] / 255)
    targets = teacher_pseudo_labels(settings, variables, samples, context)
    return mix_batch(settings, samples, targets, outputs, context)


def _colour_labels(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Returns RGB (..., 3) for labels (...). Ignored pixels are black."""
    return PALETTE[labels] * (labels < class_count)[..., None]


def _colour_disparity(disparity: np.ndarray) -> np.ndarray:
    """Returns RGB (H, W, 3), in which near is bright."""
    disparity = np.nan_to_num(disparity)
    low, high = np.percentile(disparity, [1, 99])
    levels = 255 * ((disparity - low) / max(high - low, 1e-12)).clip(0, 1)
    return cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_MAGMA)[..., ::-1]


def _to_uint8(images: np.ndarray) -> np.ndarray:
    return (255 * np.nan_to_num(images)).astype(np.uint8)
