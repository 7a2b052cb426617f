"""Predicts the labels and the depth of one image, at any size."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.task import Program, uint8_spec
from jaxtrain.recipes.segdepth.geometry import disparity_to_depth
from jaxtrain.recipes.segdepth.model import ModelSettings, Outputs, run_inference
from jaxtrain.recipes.segdepth.samples import resize_image
from jaxtrain.trees import Variables

# One image's logits (C, H, W) and disparity (1, H, W). Each is None if the model lacks that decoder.
ImageMaps = tuple[Array | None, Array | None]


class Prediction(NamedTuple):
    """One image's result. Each field is (H, W), or None if the model lacks that decoder."""

    labels: np.ndarray | None
    depth: np.ndarray | None  # Its scale is arbitrary.


class Predictor:
    """Predicts for an RGB uint8 image (H, W, 3) of any size, and returns the result at that size."""

    def __init__(self, config: ConfigDict, variables: Variables):
        self._input_size = tuple(config.data.size)
        self._depth_range = tuple(config.loss.mono.depths)
        self._variables = jax.device_put(variables)
        self._predict_maps = jax.jit(partial(_predict_maps, ModelSettings.from_config(config)))

    def __call__(self, image: np.ndarray) -> Prediction:
        maps = self._predict_maps(self._variables, resize_image(image, self._input_size))
        return decode_prediction(maps, image.shape[:2], self._depth_range)


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    predict_maps = partial(_predict_maps, ModelSettings.from_config(config), variables)
    return {"maps": Program(predict_maps, (uint8_spec(*config.data.size, 3),))}


def first_image_maps(outputs: Outputs) -> ImageMaps:
    """Returns the full-resolution logits and disparity of a batch's first image, with the channels first."""
    logits = outputs.logits[0][0].transpose(2, 0, 1) if outputs.logits else None
    disparity = outputs.disparities[0][0].transpose(2, 0, 1) if outputs.disparities else None
    return logits, disparity


def decode_prediction(maps: ImageMaps, size: Sequence[int], depth_range: Sequence[float]) -> Prediction:
    """Resizes the maps to `size`, and converts them to labels and depth."""
    logits, disparity = maps
    labels = None if logits is None else _resize_and_argmax(np.asarray(logits), size)
    if disparity is None:
        return Prediction(labels, depth=None)
    resized_disparity = cv2.resize(np.asarray(disparity)[0], size[::-1])
    depth = disparity_to_depth(resized_disparity, depth_range)
    return Prediction(labels, np.asarray(depth))


def _resize_and_argmax(logits: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Returns uint8 labels at `size`. It resizes one class at a time, since all at once could take gigabytes."""
    labels = np.zeros(size, np.uint8)
    best_logits = np.full(size, -np.inf, np.float32)
    for label, class_logits in enumerate(logits):
        resized = cv2.resize(class_logits, size[::-1])
        labels[resized > best_logits] = label
        best_logits = np.maximum(best_logits, resized)
    return labels


def _predict_maps(model: ModelSettings, variables: Variables, image: Array) -> ImageMaps:
    outputs, _ = run_inference(model, variables, image[None] / 255)
    return first_image_maps(outputs)
