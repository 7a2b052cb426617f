"""From images of any size to the objects in them."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from ml_collections import ConfigDict

from jaxtrain.data.ahead import ahead
from jaxtrain.data.boxes.records import rectangles
from jaxtrain.data.ragged import batches_by, filled
from jaxtrain.engine.task import Program, pixels
from jaxtrain.recipes.detect.augment import fitted, padded
from jaxtrain.recipes.detect.boxes import STRIDES, Anchors, anchors_of, decoded
from jaxtrain.recipes.detect.model import Outputs, make_model
from jaxtrain.trees import Variables

Key = TypeVar("Key")


class Detections(NamedTuple):
    boxes: Any  # (N, 4) as x1, y1, x2, y2.
    scores: Any  # (N,).
    labels: Any  # (N,): places in `data.classes`.

    def only(self, which: Any) -> "Detections":
        return Detections(*(x[which] for x in self))


def candidates(outputs: Outputs, anchors: Anchors, most: int) -> Detections:
    """The best pairs of an anchor and a class in each level, with a batch axis."""
    scores, levels = jnp.sqrt(jax.nn.sigmoid(outputs.objectness) * jax.nn.sigmoid(outputs.classes)), []
    batch, _, classes = scores.shape
    for stride in STRIDES:
        first, last = np.flatnonzero(anchors.strides == stride)[[0, -1]].tolist()
        best, pairs = lax.top_k(scores[:, first : last + 1].reshape(batch, -1), min(most, last + 1 - first))
        levels.append((first + pairs // classes, best, pairs % classes))
    chosen, best, labels = (jnp.concatenate(parts, axis=1) for parts in zip(*levels, strict=True))
    return Detections(jnp.take_along_axis(decoded(outputs.offsets, anchors), chosen[..., None], 1), best, labels)


def suppressed(found: Detections, threshold: float, overlap: float) -> Detections:
    """Greedy non-maximum suppression within each class of one image. The best come first."""
    found, kept = found.only((found.scores > threshold) & np.isfinite(found.boxes).all(1)), list[int]()
    for label in np.unique(found.labels):
        own = np.flatnonzero(found.labels == label)
        best = cv2.dnn.NMSBoxes(rectangles(found.boxes[own]).tolist(), found.scores[own].tolist(), 0, overlap)
        kept += [own[index] for index in best]
    return found.only(np.array(sorted(kept, key=lambda index: -found.scores[index]), int))


def letterboxed(image: np.ndarray, side: int, square: bool = False) -> np.ndarray:
    """With that long side, and the short one padded to the next multiple of 32 above it."""
    image, unit = fitted(image, side), STRIDES[-1]
    return padded(image, *(side if square else min(side, (n // unit + 1) * unit) for n in image.shape[:2]))


def _in_batch(config: ConfigDict, variables: Variables, images: Array) -> Detections:
    outputs: Any = make_model(config).apply(variables, images)
    return candidates(outputs, anchors_of(images.shape[1:3]), config.test.per_level)


class Detector:
    def __init__(self, config: ConfigDict):
        self._test, self._forward = config.test, jax.jit(partial(_in_batch, config))

    def __call__(
        self, variables: Variables, images: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, Detections]]:
        """Of RGB uint8 images (H, W, 3), each with a key. Only those of one shape keep their order."""
        test, variables = self._test, jax.device_put(variables)
        prepared = ((key, image.shape[:2], letterboxed(image, test.size, test.square)) for key, image in images)
        for batch in ahead(batches_by(prepared, lambda item: item[2].shape, test.batch_size)):
            keys, sizes, inputs = zip(*batch, strict=True)
            outputs = self._forward(variables, filled(np.stack(inputs), test.batch_size))
            results = zip(*jax.device_get(outputs), strict=True)
            for key, size, result in zip(keys, sizes, results, strict=False):
                found = suppressed(Detections(*result), test.threshold, test.nms)
                boxes = (found.boxes.astype(float) * max(size) / test.size).clip(0, np.tile(size[::-1], 2))
                yield key, found._replace(boxes=boxes)


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    images = pixels(config.export.batch_size, config.test.size, config.test.size, 3)
    return {"candidates": Program(lambda images: _in_batch(config, variables, images)._asdict(), (images,))}
