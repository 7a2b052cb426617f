"""The source of augmented training examples."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.boxes.listing import list_split, with_class_indices
from jaxtrain.data.boxes.records import AnnotatedImage
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.loader import Batching
from jaxtrain.errors import UsageError
from jaxtrain.recipes.detect import augment
from jaxtrain.recipes.detect.augment import AugmentSettings, Sample

_CACHE_GIGABYTES = 0.5
_STRETCH_PROBABILITY = 0.5  # How often a mosaic's tile is resized to a square instead of keeping its aspect ratio.


@dataclass(frozen=True)
class ExampleSettings:
    """The keys of the config's `data` section that shape an example."""

    size: int
    min_box: float
    max_objects: int


def training_categories(data: ConfigDict) -> dict[int, str]:
    """Returns the names of the training split's categories, by id."""
    categories = list_split(data, data.train_split).categories
    if not categories:
        raise UsageError(f"The split {data.train_split!r} of {data.root} has no boxes to train on.")
    return categories


def _trainable_mask(record: AnnotatedImage) -> np.ndarray:
    """Returns whether each box can be trained on, as far as the labels tell without reading the image."""
    min_side = 0 if record.relative else 1
    is_trainable = []
    for box in record.boxes:
        x1, y1, x2, y2 = box.corners
        is_trainable.append(not box.ignored and box.area != 0 and min(x2 - x1, y2 - y1) > min_side)
    return np.array(is_trainable, bool)


class DetectionSource:
    """The training split as a `Source`. With S = `data.size` and G = `data.max_objects`, an example holds:

    image    RGB uint8 (S, S, 3)
    boxes    (G, 4) as x1, y1, x2, y2
    labels   (G,), with -1 for padding
    dropped  the number of boxes beyond G that were left out
    """

    def __init__(self, config: ConfigDict):
        data = config.data
        self._settings = settings_from(ExampleSettings, data)
        self._augment = settings_from(AugmentSettings, config.augment)
        self._mosaic_steps = round(config.steps * (1 - config.augment.plain_ratio))
        self._records = with_class_indices(list_split(data, data.train_split), data)
        if not any(_trainable_mask(record).any() for record in self._records):
            raise UsageError(
                f"The split {data.train_split!r} of {data.root} has no boxes to train on. Crowds, "
                "difficult objects and boxes with no area or of one pixel do not count."
            )
        self._cached_sample = ByteCache(self._read_sample, cache_budget(_CACHE_GIGABYTES))
        self.batching = Batching(at=self._source_at)

    def __len__(self) -> int:
        return len(self._records)

    def name(self, entry: int) -> str:
        return self._records[entry].name

    def _source_at(self, step: int) -> Self:
        """Returns the source for a step's batch. Near the end of the run, it makes no mosaics."""
        source = copy(self)
        if step >= self._mosaic_steps:
            source._augment = replace(self._augment, mosaic=0.0)
        return source

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        image, boxes, labels = self._augmented_sample(entry, rng)
        size, max_objects = self._settings.size, self._settings.max_objects

        short_sides = (boxes[:, 2:] - boxes[:, :2]).min(1)
        kept = np.flatnonzero(short_sides > self._settings.min_box)
        dropped_count = max(len(kept) - max_objects, 0)
        if dropped_count:
            kept = np.sort(rng.choice(kept, max_objects, replace=False))
        padding = max_objects - len(kept)
        return {
            "image": augment.pad_image(image, size, size),
            "boxes": np.pad(boxes[kept], ((0, padding), (0, 0))).astype(np.float32),
            "labels": np.pad(labels[kept], (0, padding), constant_values=-1),
            "dropped": np.int32(dropped_count),
        }

    def _augmented_sample(self, entry: int, rng: np.random.Generator) -> Sample:
        if rng.random() < self._augment.mosaic:
            sample = self._warped_mosaic(entry, rng)
            if rng.random() < self._augment.mixup:
                other_entry = int(rng.integers(len(self)))
                sample = augment.mixup(sample, self._warped_mosaic(other_entry, rng), rng)
        else:
            sample = self._sample(entry, stretch=False)
            sample = augment.random_perspective(sample, sample.width_and_height.tolist(), self._augment, rng)
        sample = sample._replace(image=augment.jitter_hsv(sample.image, self._augment.hsv, rng))
        if rng.random() < self._augment.flip:
            sample = augment.flip_horizontally(sample)
        if self._augment.vertical_flip and rng.random() < self._augment.vertical_flip:
            sample = augment.flip_vertically(sample)
        return sample

    def _warped_mosaic(self, entry: int, rng: np.random.Generator) -> Sample:
        tile_count = 9 if rng.random() < self._augment.nine_tiles else 4
        other_entries = rng.integers(len(self), size=tile_count - 1).tolist()
        tiles = [self._sample(entry, stretch=rng.random() < _STRETCH_PROBABILITY)]
        for other_entry in other_entries:
            try:
                tiles.append(self._sample(other_entry, stretch=rng.random() < _STRETCH_PROBABILITY))
            except UsageError:  # The loader reports an unreadable image when its own entry comes up.
                tiles.append(tiles[0])
        tiles = [tiles[index] for index in rng.permutation(tile_count)]
        size = self._settings.size
        return augment.random_perspective(augment.mosaic(tiles, size, rng), (size, size), self._augment, rng)

    def _sample(self, entry: int, *, stretch: bool) -> Sample:
        """Returns an image with its long side at `data.size` or, with `stretch`, both sides."""
        return self._cached_sample(entry, stretch)

    def _read_sample(self, entry: int, stretch: bool) -> Sample:
        image = self._records[entry].read()
        record = self._records[entry]._replace(size=(image.shape[0], image.shape[1]))
        # As in the original, a box ends at its last pixel and not after it.
        boxes = (record.corners() - [0, 0, 1, 1]).clip(0, record.extent - 1)
        labels = np.array([box.category for box in record.boxes], np.int32)
        is_kept = _trainable_mask(record) & (boxes[:, 2:] > boxes[:, :2]).all(1)

        size = self._settings.size
        image = cv2.resize(image, (size, size)) if stretch else augment.resize_long_side(image, size)
        new_extent = np.tile(image.shape[1::-1], 2)
        return Sample(image, boxes[is_kept] * new_extent / record.extent, labels[is_kept])
