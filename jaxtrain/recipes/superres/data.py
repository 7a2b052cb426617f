"""Training examples: aligned patches of an input and its target."""

import logging
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.cache import GIB, cache_budget
from jaxtrain.recipes.superres.pairs import PairSettings, list_pairs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PatchSettings:
    """The keys of the config's `data` section that decide how a scan is cut into patches."""

    size: tuple[int, int]
    channels: int
    patches_per_scan: int


def first_slice_shape(config: ConfigDict) -> tuple[int, ...]:
    """Returns the shape (H, W, C) of the first training scan's slices."""
    _, target = list_pairs(config.data, "train")[0].read(PairSettings.from_config(config))
    return target.shape[1:]


def pad_to_patch(images: np.ndarray, patch_size: tuple[int, int]) -> np.ndarray:
    """Mirrors images (N, H, W, C) at the bottom and the right until a patch fits."""
    missing_rows, missing_columns = np.maximum(np.subtract(patch_size, images.shape[1:3]), 0)
    return np.pad(images, ((0, 0), (0, missing_rows), (0, missing_columns), (0, 0)), "symmetric")


class Patches:
    """A `Source` of `input` and `target`, float32 (height, width, channels). Opening it reads and checks every scan.

    A plane is one slice with all of its channels or, if `data.channels` is 1, with one of them. Each scan has
    `data.patches_per_scan` entries, which draw a random plane. If that is 0, it has one entry for each plane.
    """

    def __init__(self, config: ConfigDict, split: str):
        self._settings = settings_from(PatchSettings, config.data)
        self._pair_settings = PairSettings.from_config(config)
        self._pairs = list_pairs(config.data, split)
        self._cache: dict[int, np.ndarray] = {}

        budget = cache_budget(config.data.cached_gb)
        total_bytes = 0
        entry_counts = []
        for index in range(len(self._pairs)):
            scans = self._read_pair(index)
            entry_counts.append(self._settings.patches_per_scan or self._plane_count(scans))
            total_bytes += scans.nbytes
            if total_bytes <= budget:
                self._cache[index] = scans
        gigabytes = total_bytes / GIB
        if gigabytes > config.data.cached_gb:
            log.warning("The %s split has %.1f GB. What exceeds data.cached_gb is slow to read.", split, gigabytes)
        self._first_entries = [0, *accumulate(entry_counts)]

    def __len__(self) -> int:
        return self._first_entries[-1]

    def name(self, entry: int) -> str:
        return self._pairs[self._pair_index(entry)].name

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        settings = self._settings
        index = self._pair_index(entry)
        scans = self._read_pair(index)
        if settings.patches_per_scan:
            plane = int(rng.integers(self._plane_count(scans)))
        else:
            plane = entry - self._first_entries[index]
        first_channel, slice_index = divmod(plane, scans.shape[1])
        planes = scans[:, slice_index, :, :, first_channel : first_channel + settings.channels]

        height, width = settings.size
        slack = np.maximum(np.subtract(planes.shape[1:3], settings.size), 0)
        top, left = rng.integers(slack + 1)
        input_patch, target_patch = pad_to_patch(planes[:, top : top + height, left : left + width], settings.size)
        return {"input": input_patch, "target": target_patch}

    def _pair_index(self, entry: int) -> int:
        return bisect_right(self._first_entries, entry) - 1

    def _plane_count(self, scans: np.ndarray) -> int:
        _, slice_count, _, _, channels = scans.shape
        return slice_count * channels // self._settings.channels

    def _read_pair(self, index: int) -> np.ndarray:
        """Returns a pair's input and target, stacked to (2, S, H, W, C)."""
        if index in self._cache:
            return self._cache[index]
        scan, target = self._pairs[index].read(self._pair_settings)
        return np.stack([scan.slices, target])
