"""Restoring whole scans from overlapping patches, and writing them like their inputs."""

from collections.abc import Callable
from functools import partial
from itertools import islice, product
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.ragged import filled
from jaxtrain.engine.task import Program, Request, floats
from jaxtrain.recipes.superres.data import padded
from jaxtrain.recipes.superres.model import Networks, make_networks
from jaxtrain.recipes.superres.pairs import Pair, list_pairs, named_as_inputs, scan_names
from jaxtrain.recipes.superres.scans import Scan, read_scan
from jaxtrain.trees import Variables


def _starts(side: int, patch: int, stride: int) -> list[int]:
    return [*range(0, side - patch, min(stride, patch) or (patch + 1) // 2), side - patch]


class Restorer:
    def __init__(self, config: ConfigDict):
        self._config = config
        self._restore = jax.jit(partial(make_networks(config).apply, method=Networks.restore))

    def patches(self, variables: Variables, images: np.ndarray) -> np.ndarray:
        """No more than `test.batch_size` of them."""
        return np.asarray(self._restore(variables, filled(images, self._config.test.batch_size)).images)[: len(images)]

    def __call__(self, variables: Variables, slices: np.ndarray) -> np.ndarray:
        """(S, H, W, C) of any size. Overlaps are averaged."""
        data, test, whole = self._config.data, self._config.test, padded(slices, self._config.data)
        total, cover = np.zeros_like(whole), np.zeros((*whole.shape[1:3], 1), np.float32)
        height, width = data.size
        tops, lefts = _starts(whole.shape[1], height, test.stride), _starts(whole.shape[2], width, test.stride)
        windows = [np.s_[top : top + height, left : left + width] for top, left in product(tops, lefts)]
        for window in windows:
            cover[window] += 1
        channels = [np.s_[first : first + data.channels] for first in range(0, whole.shape[-1], data.channels)]
        remaining = ((cut, *window, group) for cut, window, group in product(range(len(whole)), windows, channels))
        while places := list(islice(remaining, test.batch_size)):
            outputs = self.patches(variables, np.stack([whole[place] for place in places]))
            for place, output in zip(places, outputs, strict=True):
                total[place] += output
        return (total / cover)[:, : slices.shape[1], : slices.shape[2]]


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """On a scan or a folder of them, or else on the inputs of `data.split`."""
    request.refuse_mask()
    readers = _given(config, request.input) if request.input else _held_out(config)
    for folder in (request.input, config.data.root):
        request.destination.refuse_inside(folder)
    request.destination.require_free(readers)
    restorer, variables = Restorer(config), jax.device_put(variables)
    for name, read in tqdm(readers.items(), unit="scan", disable=None):
        scan = read()
        (request.output / name).parent.mkdir(parents=True, exist_ok=True)
        scan.write_like(request.output / name, restorer(variables, scan.slices))


def _given(config: ConfigDict, path: Path) -> dict[str, Callable[[], Scan]]:
    """Of a folder of pairs, only the inputs."""
    folder, names = (path, scan_names(path)) if path.is_dir() else (path.parent, [path.name])
    return {name: partial(read_scan, folder / name, config.data) for name in named_as_inputs(names) or names}


def _held_out(config: ConfigDict) -> dict[str, Callable[[], Scan]]:
    def read(pair: Pair) -> Scan:
        return pair.read(config)[0]

    return {pair.name: partial(read, pair) for pair in list_pairs(config.data, config.data.split)}


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    restore = partial(make_networks(config).apply, variables, method=Networks.restore)
    patches = floats(config.export.batch_size, *config.data.size, config.data.channels)
    return {"restore": Program(lambda patches: restore(patches).images, (patches,))}  # type: ignore[union-attr]
