"""Scores on fixed patches during training, and on whole scans otherwise. The baseline returns its input."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.ragged import filled
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.recipes.superres import losses
from jaxtrain.recipes.superres.data import Patches
from jaxtrain.recipes.superres.metrics import averaged, measured
from jaxtrain.recipes.superres.model import Networks, make_networks
from jaxtrain.recipes.superres.pairs import Pair, list_pairs, require_same_shape
from jaxtrain.recipes.superres.pictures import SHOWN, panels
from jaxtrain.recipes.superres.predict import Restorer
from jaxtrain.recipes.superres.scans import Scan, read_scan
from jaxtrain.trees import Variables

Measures = Sequence[Mapping[str, float]]


def make_evaluator(config: ConfigDict) -> Callable[[Variables], Evaluation]:
    return OnPatches(config) if config.data.split == "val" else OnScans(config, config.data.split)


def _compared(config: ConfigDict, ours: Measures, of_inputs: Measures) -> Evaluation:
    identity = averaged(of_inputs)
    scores = averaged(ours) | {f"input_{name}": identity[name] for name in ("psnr", "ssim")}
    return Evaluation(scores, identity.get(config.test.metric))


class OnPatches:
    """The validation split, with the losses and the critic's verdicts too."""

    def __init__(self, config: ConfigDict):
        self._config, self._patches = config, Patches(config, "val")
        self._run = jax.jit(self._output_and_terms)

    def _output_and_terms(self, variables: Variables, images: Array, target: Array) -> tuple[Array, dict[str, Array]]:
        config = self._config
        output: Any = make_networks(config).apply(variables, images, method=Networks.restore)
        terms = losses.model_terms(config, variables, output, target)
        if config.critic.name != "none":
            terms |= {
                f"critic/{k}": x for k, x in losses.critic_terms(config, variables, output.images, target).items()
            }
        return output.images, terms

    def _batch(self, variables: Variables, entries: range) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """Inputs, outputs and targets, and the terms of each."""
        examples = [self._patches.example(entry, np.random.default_rng(entry)) for entry in entries]
        inputs, targets = (np.stack([example[name] for example in examples]) for name in ("input", "target"))
        size = self._config.test.batch_size
        outputs, terms = jax.device_get(self._run(variables, filled(inputs, size), filled(targets, size)))
        return [inputs, outputs[: len(inputs)], targets], terms

    def __call__(self, variables: Variables) -> Evaluation:
        variables, entries, size = jax.device_put(variables), range(len(self._patches)), self._config.test.batch_size
        own = []
        for first in multihost.share(entries[::size]):
            images, terms = self._batch(variables, entries[first : first + size])
            for row, (poor, output, target) in enumerate(zip(*(x[:, None] for x in images), strict=True)):
                ours = measured(output, target) | {name: float(values[row]) for name, values in terms.items()}
                own.append((first + row, (ours, measured(poor, target))))
        result = _compared(self._config, *zip(*multihost.gather_in_order(own), strict=True))
        result.pictures["patches"] = panels(*self._batch(variables, entries[:: len(entries) // SHOWN or 1][:size])[0])
        return result


class OnScans:
    """Stitched from patches, with a case and a picture of the middle slice for each scan."""

    def __init__(self, config: ConfigDict, split: str):
        self._config, self._pairs, self._restorer = config, list_pairs(config.data, split), Restorer(config)
        for pair in self._pairs:
            pair.read(config)  # A mistake shows now, and not after training.

    def __call__(self, variables: Variables) -> Evaluation:
        restore = partial(self._restorer, jax.device_put(variables))
        return self._rated(lambda pair, scan: restore(scan.slices))

    def score_folder(self, folder: Path) -> Evaluation:
        def saved(pair: Pair, scan: Scan) -> np.ndarray:
            output = read_scan(folder / pair.name, self._config.data, scan.window).slices
            require_same_shape(folder / pair.name, output, pair.target, scan.slices)
            return output

        return self._rated(saved)

    def _rated(self, output_of: Callable[[Pair, Scan], np.ndarray]) -> Evaluation:
        own, pictures = list[Any](), dict[str, np.ndarray]()
        for position, pair in multihost.share(list(enumerate(self._pairs))):
            scan, target = pair.read(self._config)
            output = output_of(pair, scan)
            own.append((position, (measured(output, target), measured(scan.slices, target))))
            if len(pictures) < SHOWN:
                pictures[f"scan{position}"] = panels(*(x[len(x) // 2, None] for x in (scan.slices, output, target)))
        ours, of_inputs = zip(*multihost.gather_in_order(own), strict=True)
        result = _compared(self._config, ours, of_inputs)
        result.pictures.update(pictures)
        for pair, *measures in zip(self._pairs, ours, of_inputs, strict=True):
            result.cases.append({"scan": pair.name, **_compared(self._config, *([x] for x in measures)).scores})
        return result
