"""Long exposures of whole videos, and what the loss sees of a training batch."""

from collections import deque
from functools import partial

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.images import shrunk
from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.nn.warp import warp
from jaxtrain.recipes.stabilise import losses
from jaxtrain.recipes.stabilise.model import offsets_of
from jaxtrain.recipes.stabilise.predict import Steadied
from jaxtrain.reports.drawing import sheet
from jaxtrain.trees import Variables

SHOWN = 4


class Exposures:
    """The mean of the last frames, shaky on the left and steady on the right. The steadier one is the sharper."""

    def __init__(self) -> None:
        self._recent = deque[list[np.ndarray]](maxlen=6)

    def add(self, frame: Steadied) -> None:
        self._recent.append([shrunk(frame.shaky, 640), shrunk(frame.steady, 640)])

    def picture(self) -> np.ndarray:
        return sheet([np.mean(self._recent, 0).astype(np.uint8)], 288)


def _columns(config: ConfigDict, variables: Variables, batch: Batch) -> list[Array]:
    """For t - 1: the latest history, input, output, mask, target, and the next target warped onto it."""
    frames = losses.network_input(batch)
    x = losses.outputs_of(offsets_of(config, variables, frames), batch)
    maps = losses.correlations(config, variables, x) if config.loss.weights.cor else ()
    earlier = [column[::2] for column in (frames[:, -2] / 255, x.shaky, x.images, x.masks, x.stable)]
    warped = warp(x.stable[1::2], losses.stable_flow(config, variables, batch))[0]
    columns = [*earlier, warped, *(own[::2, ..., None] for own in maps)]
    return [jnp.broadcast_to(255 * jnp.nan_to_num(own), (*own.shape[:3], 3)).astype(jnp.uint8) for own in columns]


class OfBatch:
    def __init__(self, config: ConfigDict):
        self._columns, self._size = jax.jit(partial(_columns, config)), config.data.size[::-1]

    def __call__(self, variables: Variables, batch: Batch) -> Pictures:
        columns = jax.device_get(self._columns(variables, {name: x[:SHOWN] for name, x in batch.items()}))
        resize = partial(cv2.resize, dsize=self._size, interpolation=cv2.INTER_NEAREST)
        return {"samples": sheet([[*map(resize, row)] for row in zip(*columns, strict=True)], 144)}
