"""Long exposures of held-out videos, and pictures of what the loss sees in a training batch."""

from collections import deque
from functools import partial

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtrain.data.images import shrink_to_fit
from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.stabilise.model import predict_offsets
from jaxtrain.recipes.stabilise.objective import (
    LossSettings,
    feature_correlations,
    network_input,
    stable_flow,
    warp_batch,
)
from jaxtrain.recipes.stabilise.predict import StabilisedFrame
from jaxtrain.reports.drawing import tile_rows
from jaxtrain.trees import Variables

MAX_SHOWN = 4
_EXPOSURE_FRAMES = 6
_EXPOSURE_MAX_SIDE = 640


class LongExposure:
    """The mean of a video's last frames, shaky on the left and stabilised on the right. Steadier video is sharper."""

    def __init__(self) -> None:
        self._recent = deque[list[np.ndarray]](maxlen=_EXPOSURE_FRAMES)

    def add(self, frame: StabilisedFrame) -> None:
        self._recent.append(
            [shrink_to_fit(frame.shaky, _EXPOSURE_MAX_SIDE), shrink_to_fit(frame.steady, _EXPOSURE_MAX_SIDE)]
        )

    def draw(self) -> np.ndarray:
        return tile_rows([np.mean(self._recent, 0).astype(np.uint8)], 288)


class BatchPictures:
    """Draws the first samples of a training batch, one in each row."""

    def __init__(self, settings: LossSettings, size: tuple[int, int]):
        self._draw_columns = jax.jit(partial(_draw_columns, settings))
        self._size = size

    def __call__(self, variables: Variables, batch: Batch) -> Pictures:
        first_samples = {name: array[:MAX_SHOWN] for name, array in batch.items()}
        columns = jax.device_get(self._draw_columns(variables, first_samples))
        resize = partial(cv2.resize, dsize=self._size[::-1], interpolation=cv2.INTER_NEAREST)
        rows = [[resize(cell) for cell in row] for row in zip(*columns, strict=True)]
        return {"samples": tile_rows(rows, 144)}


def _draw_columns(settings: LossSettings, variables: Variables, batch: Batch) -> list[Array]:
    """Returns columns of uint8 images (B, h, w, 3) for the time t - 1.

    They show the newest frame of the history, the input, the output, its mask, the target, the next target warped back
    along the flow and, if the `cor` term is enabled, its two correlation matrices.
    """
    frames = network_input(batch)
    warped = warp_batch(predict_offsets(settings.model, variables, frames), batch)
    newest_history = frames[:, -2] / 255
    columns = [images[::2] for images in (newest_history, warped.shaky, warped.outputs, warped.masks, warped.stable)]
    next_target, _ = warp(warped.stable[1::2], stable_flow(settings, variables, batch))
    columns.append(next_target)
    if settings.model.has_encoder:
        columns += [matrix[::2, ..., None] for matrix in feature_correlations(settings.model, variables, warped)]
    return [_to_rgb_uint8(column) for column in columns]


def _to_rgb_uint8(images: Array) -> Array:
    """Converts grey (B, h, w, 1) or RGB (B, h, w, 3) in [0, 1]."""
    return jnp.broadcast_to(255 * jnp.nan_to_num(images), (*images.shape[:3], 3)).astype(jnp.uint8)
