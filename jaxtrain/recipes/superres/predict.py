"""Restores whole scans with a sliding window, and writes them in the form of their inputs."""

from collections.abc import Callable
from functools import partial
from itertools import islice, product
from pathlib import Path

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.config.settings import settings_from
from jaxtrain.data.ragged import pad_batch
from jaxtrain.engine.task import Program, Request, float32_spec
from jaxtrain.recipes.superres.data import PatchSettings, pad_to_patch
from jaxtrain.recipes.superres.model import ModelSettings, Networks, make_networks
from jaxtrain.recipes.superres.pairs import Pair, PairSettings, is_input_name, list_pairs, list_scan_names
from jaxtrain.recipes.superres.scans import Scan, ScanSettings, read_scan
from jaxtrain.trees import Variables

ScanReaders = dict[str, Callable[[], Scan]]  # By the name of the output file.


def _restore_images(settings: ModelSettings, variables: Variables, patches: Array) -> Array:
    return make_networks(settings).apply(variables, patches, method=Networks.restore).images  # type: ignore[union-attr]


def _window_starts(side: int, patch_side: int, stride: int) -> list[int]:
    """Returns where patches start along an axis. The last one ends at the border, and stride 0 is half a patch."""
    step = min(stride, patch_side) if stride else (patch_side + 1) // 2
    last_start = side - patch_side
    return [*range(0, last_start, step), last_start]


class Restorer:
    """The compiled model in inference mode."""

    def __init__(self, config: ConfigDict):
        self._patch = settings_from(PatchSettings, config.data)
        self._stride = config.test.stride
        self._batch_size = config.test.batch_size
        self._restore = jax.jit(partial(_restore_images, ModelSettings.from_config(config)))

    def restore_patches(self, variables: Variables, patches: np.ndarray) -> np.ndarray:
        """Restores at most `test.batch_size` patches (N, H, W, C)."""
        return np.asarray(self._restore(variables, pad_batch(patches, self._batch_size)))[: len(patches)]

    def restore_scan(self, variables: Variables, slices: np.ndarray) -> np.ndarray:
        """Restores slices (S, H, W, C) of any size, and averages the patches where they overlap."""
        inputs = pad_to_patch(slices, self._patch.size)
        slice_count, height, width, channels = inputs.shape
        windows = self._windows(height, width)
        coverage = np.zeros((height, width, 1), np.float32)
        for window in windows:
            coverage[window] += 1

        group_size = self._patch.channels
        channel_groups = [slice(start, start + group_size) for start in range(0, channels, group_size)]
        regions = (
            (slice_index, rows, columns, channel_group)
            for slice_index, (rows, columns), channel_group in product(range(slice_count), windows, channel_groups)
        )
        total = np.zeros_like(inputs)
        while batch_regions := list(islice(regions, self._batch_size)):
            outputs = self.restore_patches(variables, np.stack([inputs[region] for region in batch_regions]))
            for region, output in zip(batch_regions, outputs, strict=True):
                total[region] += output
        return (total / coverage)[:, : slices.shape[1], : slices.shape[2]]

    def _windows(self, height: int, width: int) -> list[tuple[slice, slice]]:
        """Returns the rows and columns of the patches that cover a slice."""
        patch_height, patch_width = self._patch.size
        rows = [slice(top, top + patch_height) for top in _window_starts(height, patch_height, self._stride)]
        columns = [slice(left, left + patch_width) for left in _window_starts(width, patch_width, self._stride)]
        return list(product(rows, columns))


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Restores the scan or the folder in `--input`, or else the inputs of `data.split`."""
    request.refuse_mask()
    readers = _file_readers(config, request.input) if request.input else _split_readers(config)
    for folder in (request.input, config.data.root):
        request.destination.refuse_inside(folder)
    request.destination.require_free(readers)
    restorer = Restorer(config)
    variables = jax.device_put(variables)
    for name, read in tqdm(readers.items(), unit="scan", disable=None):
        scan = read()
        output = request.output / name
        output.parent.mkdir(parents=True, exist_ok=True)
        scan.write_like(output, restorer.restore_scan(variables, scan.slices))


def _file_readers(config: ConfigDict, path: Path) -> ScanReaders:
    """Returns readers for one file or a folder's scans. In a folder of pairs, the targets are skipped."""
    folder = path if path.is_dir() else path.parent
    names = list_scan_names(path) if path.is_dir() else [path.name]
    input_names = [name for name in names if is_input_name(name)] or names
    settings = settings_from(ScanSettings, config.data)
    return {name: partial(read_scan, folder / name, settings) for name in input_names}


def _split_readers(config: ConfigDict) -> ScanReaders:
    settings = PairSettings.from_config(config)

    def read_input(pair: Pair) -> Scan:
        scan, _ = pair.read(settings)
        return scan

    return {pair.name: partial(read_input, pair) for pair in list_pairs(config.data, config.data.split)}


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    settings = ModelSettings.from_config(config)
    patches = float32_spec(config.export.batch_size, *settings.patch_shape)
    return {"restore": Program(partial(_restore_images, settings, variables), (patches,))}
