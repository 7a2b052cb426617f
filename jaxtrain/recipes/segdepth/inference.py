"""Labels and depth of one image, at any size."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.task import Program, pixels
from jaxtrain.recipes.segdepth.data import resized
from jaxtrain.recipes.segdepth.geometry import as_depth
from jaxtrain.recipes.segdepth.model import Outputs, infer
from jaxtrain.trees import Variables


class Prediction(NamedTuple):
    """Each is (H, W), or None if the model lacks that part."""

    labels: np.ndarray | None
    depth: np.ndarray | None  # In no particular unit.


def finest(outputs: Outputs) -> tuple[Array | None, Array | None]:
    """The first image's logits and disparity, channels first."""
    logits, disparity = (
        maps[0][0].transpose(2, 0, 1) if maps else None for maps in (outputs.logits, outputs.disparities)
    )
    return logits, disparity


def at_size(config: ConfigDict, logits: Array | None, disparity: Array | None, size: Sequence[int]) -> Prediction:
    """Class by class, since all logits of a large photograph would take gigabytes."""
    enlarged, labels, depth = partial(cv2.resize, dsize=size[::-1]), None, None
    if logits is not None:
        labels, best = np.zeros(size, np.uint8), np.full(size, -np.inf, np.float32)
        for label, plane in enumerate(map(enlarged, np.asarray(logits))):
            labels[plane > best], best = label, np.maximum(best, plane)
    if disparity is not None:
        depth = np.asarray(as_depth(enlarged(np.asarray(disparity)[0]), config.loss.mono.depths))  # type: ignore[arg-type]
    return Prediction(labels, depth)


def _maps(config: ConfigDict, variables: Variables, image: Array) -> tuple[Array | None, Array | None]:
    return finest(infer(config, variables, image[None] / 255)[0])


class Predictor:
    def __init__(self, config: ConfigDict, variables: Variables):
        self._config, self._variables = config, jax.device_put(variables)
        self._run = jax.jit(partial(_maps, config))

    def __call__(self, image: np.ndarray) -> Prediction:
        found = self._run(self._variables, resized(image, self._config.data.size))
        return at_size(self._config, found[0], found[1], image.shape[:2])


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    return {"maps": Program(partial(_maps, config, variables), (pixels(*config.data.size, 3),))}
