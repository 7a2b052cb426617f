"""Patches or whole slices of pairs of scans."""

import logging
from bisect import bisect_right
from itertools import accumulate

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.cache import GIB, cache_budget
from jaxtrain.recipes.superres.pairs import list_pairs

log = logging.getLogger(__name__)


def slice_shape(config: ConfigDict) -> tuple[int, ...]:
    """(H, W, C) of the first training scan."""
    return list_pairs(config.data, "train")[0].read(config)[1].shape[1:]


def padded(images: np.ndarray, data: ConfigDict) -> np.ndarray:
    """(N, H, W, C), mirrored at the bottom and right until a patch fits."""
    missing = [(0, max(0, side - has)) for side, has in zip(data.size, images.shape[1:3], strict=True)]
    return np.pad(images, [(0, 0), *missing, (0, 0)], "symmetric")


class Patches:
    """Examples of `input` and `target`, float32 (height, width, channels). Opening reads and checks every scan."""

    def __init__(self, config: ConfigDict, split: str):
        data = config.data
        self._config, self._pairs, self._kept = config, list_pairs(data, split), dict[int, np.ndarray]()
        counts, gigabytes = [], 0.0
        for index in range(len(self._pairs)):
            both = self._both(index)
            counts.append(data.patches_per_scan or both.shape[1] * both.shape[-1] // data.channels)
            if (gigabytes := gigabytes + both.nbytes / GIB) * GIB <= cache_budget(data.cached_gb, data.workers):
                self._kept[index] = both
        if gigabytes > data.cached_gb:
            log.warning("The %s split has %.1f GB. What exceeds data.cached_gb is slow to read.", split, gigabytes)
        self._starts = [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, entry: int) -> str:
        return self._pairs[bisect_right(self._starts, entry) - 1].name

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        data, index = self._config.data, bisect_right(self._starts, entry) - 1
        both = self._both(index)
        _, slices, height, width, channels = both.shape
        number = (
            rng.integers(slices * channels // data.channels) if data.patches_per_scan else entry - self._starts[index]
        )
        channel, cut = divmod(number, slices)
        top, left = rng.integers(np.maximum(np.subtract((height, width), data.size), 0) + 1)
        patches = both[:, cut, top : top + data.size[0], left : left + data.size[1], channel : channel + data.channels]
        return dict(zip(("input", "target"), padded(patches, data), strict=True))

    def _both(self, index: int) -> np.ndarray:
        """(2, S, H, W, C)."""
        if index in self._kept:
            return self._kept[index]
        scan, target = self._pairs[index].read(self._config)
        return np.stack([scan.slices, target])
