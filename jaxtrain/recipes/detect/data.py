"""Training examples."""

from copy import copy
from typing import Any, Self

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.boxes.listing import list_split, with_class_indices
from jaxtrain.data.boxes.records import Annotated
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.loader import Batching
from jaxtrain.errors import UsageError
from jaxtrain.recipes.detect import augment
from jaxtrain.recipes.detect.augment import Sample

_CACHED_GB = 0.5


def training_categories(data: ConfigDict) -> dict[int, str]:
    if not (categories := list_split(data, data.train_split).categories):
        raise UsageError(f"The split {data.train_split!r} of {data.root} has no boxes to train on.")
    return categories


def _trainable(image: Annotated) -> np.ndarray:
    """For each box, as far as the labels alone say."""
    least = 0 if image.relative else 1
    sides = ((box, min(box.corners[2] - box.corners[0], box.corners[3] - box.corners[1])) for box in image.boxes)
    return np.array([not box.ignored and box.area != 0 and side > least for box, side in sides], bool)


class Examples:
    """`image`, uint8 (S, S, 3); `boxes` (G, 4); `labels` (G,), -1 for padding; and the number of boxes `dropped`."""

    def __init__(self, config: ConfigDict):
        self._config, self._side, self._mosaic = config, config.data.size, config.augment.mosaic
        self._images = with_class_indices(list_split(config.data, config.data.train_split), config.data)
        if not any(_trainable(image).any() for image in self._images):
            raise UsageError(
                f"The split {config.data.train_split!r} of {config.data.root} has no boxes to train on. Crowds, "
                "difficult objects and boxes with no area or of one pixel do not count."
            )
        self._tile = ByteCache(self._read, cache_budget(_CACHED_GB, config.data.workers))
        self.batching = Batching(at=self.at)

    def __len__(self) -> int:
        return len(self._images)

    def name(self, entry: int) -> str:
        return self._images[entry].name

    def at(self, position: int) -> Self:
        """Near the end of the run, without mosaics."""
        source = copy(self)
        source._mosaic *= position < round(self._config.steps * (1 - self._config.augment.plain_ratio))
        return source

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        settings, data = self._config.augment, self._config.data
        if rng.random() < self._mosaic:
            sample = self._warped_mosaic(entry, rng)
            if rng.random() < settings.mixup:
                sample = augment.mixed(sample, self._warped_mosaic(int(rng.integers(len(self))), rng), rng)
        else:
            sample = self._tile(entry, False)
            sample = augment.warped(sample, sample.extent.tolist(), settings, rng)
        sample = sample._replace(image=augment.recoloured(sample.image, settings.hsv, rng))
        image, boxes, labels = augment.mirrored(sample) if rng.random() < settings.flip else sample

        large = np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).min(1) > data.min_box)
        kept = np.sort(rng.choice(large, data.max_objects, replace=False)) if len(large) > data.max_objects else large
        return {
            "image": augment.padded(image, self._side, self._side),
            "boxes": np.pad(boxes[kept], ((0, data.max_objects - len(kept)), (0, 0))).astype(np.float32),
            "labels": np.pad(labels[kept], (0, data.max_objects - len(kept)), constant_values=-1),
            "dropped": np.int32(len(large) - len(kept)),
        }

    def _warped_mosaic(self, entry: int, rng: np.random.Generator) -> Sample:
        others = rng.integers(len(self), size=8 if rng.random() < self._config.augment.nine_tiles else 3)
        tiles = [self._tile(entry, rng.random() < 0.5)]
        for other in others.tolist():
            try:
                tiles.append(self._tile(other, rng.random() < 0.5))
            except UsageError:  # It is reported when it is an example's own image.
                tiles.append(tiles[0])
        tiles = [tiles[index] for index in rng.permutation(len(tiles))]
        return augment.warped(augment.mosaic(tiles, self._side, rng), [self._side] * 2, self._config.augment, rng)

    def _read(self, entry: int, stretched: bool) -> Sample:
        """As in the original, a box ends at its last pixel, not after it."""
        image = self._images[entry].read()
        record = self._images[entry]._replace(size=(image.shape[0], image.shape[1]))
        boxes = (record.corners() - [0, 0, 1, 1]).clip(0, record.extent - 1)
        wanted = _trainable(record) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        image = cv2.resize(image, (self._side,) * 2) if stretched else augment.fitted(image, self._side)
        labels = np.array([box.category for box in record.boxes], np.int32)
        return Sample(image, boxes[wanted] * np.tile(image.shape[1::-1], 2) / record.extent, labels[wanted])
