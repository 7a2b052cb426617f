"""Labels, disparity and mixing, one image to a row."""

from collections.abc import Sequence
from functools import partial

import cv2
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.masks import VISIBLE_PALETTE
from jaxtrain.engine.task import Batch, Context, Pictures
from jaxtrain.recipes.segdepth.inference import Prediction
from jaxtrain.recipes.segdepth.layouts import Still
from jaxtrain.recipes.segdepth.model import infer
from jaxtrain.recipes.segdepth.objective import Mix, mix_of, teachers_labels
from jaxtrain.reports.drawing import sheet
from jaxtrain.trees import Variables

PALETTE = np.roll(VISIBLE_PALETTE, -1, 0)  # Every class has a colour of its own, and void is black.


def coloured(labels: np.ndarray, classes: int) -> np.ndarray:
    """Pixels of no class are black."""
    return PALETTE[labels] * (labels < classes)[..., None]


def shaded(disparity: np.ndarray) -> np.ndarray:
    """Near is bright."""
    low, high = np.percentile(disparity := np.nan_to_num(disparity), [1, 99])
    levels = 255 * ((disparity - low) / max(high - low, 1e-12)).clip(0, 1)
    return cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_MAGMA)[..., ::-1]


def of_prediction(config: ConfigDict, prediction: Prediction) -> list[np.ndarray]:
    labels = [] if prediction.labels is None else [coloured(prediction.labels, len(config.data.classes))]
    return labels + ([] if prediction.depth is None else [shaded(1 / prediction.depth)])


def row(config: ConfigDict, still: Still, truth: np.ndarray | None, prediction: Prediction) -> list[np.ndarray]:
    """The image, what is known of it, and the prediction."""
    known = Prediction(truth, still.depth() if still.depth and prediction.depth is not None else None)
    cells = [still.frame(0), *of_prediction(config, known), *of_prediction(config, prediction)]
    return [cv2.resize(cell, config.data.size[::-1], interpolation=cv2.INTER_AREA) for cell in cells]


def sheets(rows: Sequence[Sequence[np.ndarray]]) -> Pictures:
    return {"images": sheet(rows)} if rows else {}


def preview(config: ConfigDict, batch: Batch) -> Pictures:
    """Each stream's images with their labels and stored disparity."""
    classes = len(config.data.classes)
    draw: dict = {"image": np.asarray, "labels": partial(coloured, classes=classes), "disparity": shaded}
    columns = {name: [map(draw[key], x[key]) for key in draw if key in x] for name, x in batch.items()}
    return {name: sheet(list(zip(*own, strict=True))[: config.test.pictures or 1]) for name, own in columns.items()}


def _mix(config: ConfigDict, variables: Variables, sample: Batch) -> Mix:
    """The student stands in for the teacher."""
    context = Context(np.int32(0), jax.random.split(jax.random.key(0), len(sample["image"])), jax.random.key(1))  # type: ignore[arg-type]
    online = infer(config, variables, sample["image"] / 255)[0] if config.mix.online_depth else None
    return mix_of(config, sample, *teachers_labels(config, variables, sample, context), online, context)


class OfBatch:
    """The first stream, and the second one's mixed image, mask, labels and disparity."""

    def __init__(self, config: ConfigDict):
        self._config, self._mix = config, jax.jit(partial(_mix, config))

    def __call__(self, variables: Variables, batch: Batch) -> Pictures:
        pictures, classes = preview(self._config, {"first": batch["first"]}), len(self._config.data.classes)
        if "second" in batch:
            mix = jax.device_get(self._mix(variables, batch["second"]))
            images, masks = (
                (255 * np.nan_to_num(x)).astype(np.uint8) for x in (mix.images, mix.mask[..., None].repeat(3, -1))
            )
            columns = [images, masks, coloured(mix.labels, classes)]
            columns += [] if mix.disparity is None else [[*map(shaded, mix.disparity)]]
            pictures["mixing"] = sheet(list(zip(*columns, strict=True))[: self._config.test.pictures or 1])
        return pictures
