"""Detecting objects in images of any size: letterboxing, decoding and NMS."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.ahead import prefetch
from jaxtrain.data.boxes.records import corners_to_xywh
from jaxtrain.data.ragged import batches_by, pad_batch
from jaxtrain.engine.task import Program, uint8_spec
from jaxtrain.recipes.detect.augment import pad_image, resize_long_side
from jaxtrain.recipes.detect.boxes import STRIDES, Anchors, decode_boxes, make_anchors
from jaxtrain.recipes.detect.model import FreeYolo, Outputs, make_model
from jaxtrain.trees import Variables

Key = TypeVar("Key")


@dataclass(frozen=True)
class InferenceSettings:
    """The keys of the config's `test` section that inference depends on."""

    size: int
    square: bool
    flip: bool
    batch_size: int
    per_level: int
    threshold: float
    nms: float


class Detections(NamedTuple):
    """One image's detections as NumPy arrays or, with a leading axis, a batch's as JAX arrays."""

    boxes: Any  # (N, 4) as x1, y1, x2, y2.
    scores: Any  # (N,).
    labels: Any  # (N,): indices into `data.classes`.

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]]) -> Self:
        """Builds detections from rows of x1, y1, x2, y2, score and label."""
        table = np.reshape(rows, (-1, 6))
        return cls(table[:, :4], table[:, 4], table[:, 5].astype(int))

    def to_rows(self) -> list[list[float]]:
        return np.column_stack(self).tolist()

    def select(self, index: Any) -> Self:
        """Indexes the first axis of every field."""
        return type(self)(self.boxes[index], self.scores[index], self.labels[index])


def top_candidates(outputs: Outputs, anchors: Anchors, per_level: int) -> Detections:
    """Returns, for each image of a batch, the best-scoring pairs of an anchor and a class in each pyramid level."""
    scores = jnp.sqrt(jax.nn.sigmoid(outputs.objectness) * jax.nn.sigmoid(outputs.classes))
    batch_size, _, class_count = scores.shape
    anchor_indices, top_scores, labels = [], [], []
    for stride in STRIDES:
        in_level = np.flatnonzero(anchors.strides == stride)
        start, count = int(in_level[0]), len(in_level)
        level_scores = scores[:, start : start + count].reshape(batch_size, -1)
        best_scores, flat_indices = lax.top_k(level_scores, min(per_level, count))
        anchor_indices.append(start + flat_indices // class_count)
        top_scores.append(best_scores)
        labels.append(flat_indices % class_count)
    chosen = jnp.concatenate(anchor_indices, axis=1)
    boxes = jnp.take_along_axis(decode_boxes(outputs.offsets, anchors), chosen[..., None], 1)
    return Detections(boxes, jnp.concatenate(top_scores, axis=1), jnp.concatenate(labels, axis=1))


def non_max_suppression(candidates: Detections, score_threshold: float, iou_threshold: float) -> Detections:
    """Applies greedy per-class NMS to one image's candidates, and returns the survivors by descending score."""
    candidates = candidates.select((candidates.scores > score_threshold) & np.isfinite(candidates.boxes).all(1))
    kept: list[int] = []
    for label in np.unique(candidates.labels):
        indices = np.flatnonzero(candidates.labels == label)
        boxes, scores, _ = candidates.select(indices)
        survivors = cv2.dnn.NMSBoxes(corners_to_xywh(boxes).tolist(), scores.tolist(), 0, iou_threshold)
        kept += [indices[survivor] for survivor in survivors]
    kept.sort(key=lambda index: -candidates.scores[index])
    return candidates.select(np.array(kept, int))


def letterbox(image: np.ndarray, side: int, square: bool = False) -> np.ndarray:
    """Resizes the long side to `side`, and pads the short one to `side` or to the next multiple of 32 above it."""
    image = resize_long_side(image, side)
    if square:
        return pad_image(image, side, side)
    stride = STRIDES[-1]
    height, width = (min(side, (length // stride + 1) * stride) for length in image.shape[:2])
    return pad_image(image, height, width)


def mirror_outputs(outputs: Outputs, anchors: Anchors) -> Outputs:
    """Converts the outputs for mirrored images to those for the images themselves."""
    x, y = anchors.points.T
    mirrored_order = np.lexsort((-x, y, anchors.strides[:, 0]))
    offsets, objectness, classes = (part[:, mirrored_order] for part in outputs)
    return Outputs(offsets.at[..., 0].multiply(-1), objectness, classes)


def _predict_candidates(
    model: FreeYolo, settings: InferenceSettings, variables: Variables, images: Array
) -> Detections:
    anchors = make_anchors(images.shape[1:3])
    outputs: Any = model.apply(variables, images)
    if settings.flip:
        mirrored: Any = model.apply(variables, images[:, :, ::-1])
        outputs = jax.tree.map(lambda a, b: (a + b) / 2, outputs, mirror_outputs(mirrored, anchors))
    return top_candidates(outputs, anchors, settings.per_level)


class _Input(NamedTuple):
    key: Any
    original_size: tuple[int, int]  # Height and width.
    image: np.ndarray  # After letterboxing.


class Detector:
    """Runs the network on a stream of images, in batches of one shape."""

    def __init__(self, config: ConfigDict):
        self._settings = settings_from(InferenceSettings, config.test)
        self._predict = jax.jit(partial(_predict_candidates, make_model(config), self._settings))

    def __call__(
        self, variables: Variables, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, Detections]]:
        """Yields the key and the detections of each RGB uint8 image (H, W, 3), in that image's pixels.

        Only images of the same shape are sure to keep their order.
        """
        variables = jax.device_put(variables)
        batch_size = self._settings.batch_size
        inputs = (self._preprocess(key, image) for key, image in images)
        for batch in prefetch(batches_by(inputs, lambda item: item.image.shape, batch_size)):
            stacked = pad_batch(np.stack([item.image for item in batch]), batch_size)
            candidates = jax.device_get(self._predict(variables, stacked))
            for index, item in enumerate(batch):
                yield item.key, self._postprocess(candidates.select(index), item.original_size)

    def _preprocess(self, key: Any, image: np.ndarray) -> _Input:
        height, width = image.shape[:2]
        return _Input(key, (height, width), letterbox(image, self._settings.size, self._settings.square))

    def _postprocess(self, candidates: Detections, original_size: tuple[int, int]) -> Detections:
        height, width = original_size
        detections = non_max_suppression(candidates, self._settings.threshold, self._settings.nms)
        boxes = detections.boxes.astype(float) * max(height, width) / self._settings.size
        return detections._replace(boxes=boxes.clip(0, [width, height, width, height]))


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    """Returns the program to deploy, which maps square uint8 images to their candidates before NMS."""
    model = make_model(config)
    settings = settings_from(InferenceSettings, config.test)

    def candidates(images: Array) -> dict[str, Array]:
        return _predict_candidates(model, settings, variables, images)._asdict()

    images = uint8_spec(config.export.batch_size, settings.size, settings.size, 3)
    return {"candidates": Program(candidates, (images,))}
