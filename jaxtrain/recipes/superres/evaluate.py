"""Scores the `val` split on fixed patches, and any other split on whole scans. The baseline returns its input."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.ragged import pad_batch
from jaxtrain.engine.parallel.spread import spread
from jaxtrain.engine.task import Evaluation
from jaxtrain.recipes.superres.data import Patches
from jaxtrain.recipes.superres.losses import LossSettings, critic_terms, model_terms
from jaxtrain.recipes.superres.metrics import Measurements, average, measure
from jaxtrain.recipes.superres.model import Networks, make_networks
from jaxtrain.recipes.superres.pairs import Pair, PairSettings, list_pairs, require_same_shape
from jaxtrain.recipes.superres.pictures import MAX_DRAWN, draw_comparison
from jaxtrain.recipes.superres.predict import Restorer
from jaxtrain.recipes.superres.scans import Scan, read_scan
from jaxtrain.trees import Variables


class _Comparison(NamedTuple):
    """How close one patch or scan is to its target, after and before restoration."""

    output: Measurements
    input: Measurements


class _RestoredBatch(NamedTuple):
    """Patches (N, H, W, C), with the terms of their losses."""

    inputs: np.ndarray
    outputs: np.ndarray
    targets: np.ndarray
    terms: dict[str, np.ndarray]  # Each has one value for each patch, followed by those of the padding.


def make_evaluator(config: ConfigDict) -> Callable[[Variables], Evaluation]:
    return PatchEvaluator(config) if config.data.split == "val" else ScanEvaluator(config, config.data.split)


def _summarise(comparisons: Sequence[_Comparison], metric: str) -> Evaluation:
    input_scores = average([comparison.input for comparison in comparisons])
    scores = average([comparison.output for comparison in comparisons])
    scores |= {"input_psnr": input_scores["psnr"], "input_ssim": input_scores["ssim"]}
    return Evaluation(scores, baseline=input_scores.get(metric), baseline_method="returning the input")


def _outputs_and_terms(
    settings: LossSettings, variables: Variables, inputs: Array, targets: Array
) -> tuple[Array, dict[str, Array]]:
    """Returns the restored patches (B, H, W, C), and the model's and the critic's terms (B,), without dropout."""
    output: Any = make_networks(settings.model).apply(variables, inputs, method=Networks.restore)
    terms = model_terms(settings, variables, output, targets)
    if settings.model.critic.enabled:
        for name, values in critic_terms(settings, variables, output.images, targets).items():
            terms[f"critic/{name}"] = values
    return output.images, terms


class PatchEvaluator:
    """The evaluator of the `val` split's patches. It also reports the losses and the critic's probabilities."""

    def __init__(self, config: ConfigDict):
        self._metric = config.test.metric
        self._batch_size = config.test.batch_size
        self._patches = Patches(config, "val")
        self._outputs_and_terms = jax.jit(partial(_outputs_and_terms, LossSettings.from_config(config)))

    def __call__(self, variables: Variables) -> Evaluation:
        variables = jax.device_put(variables)
        entries = range(len(self._patches))

        def compare_batch(variables: Variables, start: int) -> list[_Comparison]:
            batch = self._restore_batch(variables, entries[start : start + self._batch_size])
            return [_compare_patch(batch, row) for row in range(len(batch.inputs))]

        batches = spread(compare_batch, variables, entries[:: self._batch_size])
        evaluation = _summarise([_Comparison(*fields) for batch in batches for fields in batch], self._metric)

        spacing = max(len(entries) // MAX_DRAWN, 1)
        drawn = self._restore_batch(variables, entries[::spacing][: self._batch_size])
        evaluation.pictures["patches"] = draw_comparison(drawn.inputs, drawn.outputs, drawn.targets)
        return evaluation

    def _restore_batch(self, variables: Variables, entries: range) -> _RestoredBatch:
        # Each entry seeds its own crop, so every evaluation sees the same patches.
        examples = [self._patches.example(entry, np.random.default_rng(entry)) for entry in entries]
        inputs = np.stack([example["input"] for example in examples])
        targets = np.stack([example["target"] for example in examples])
        outputs, terms = jax.device_get(
            self._outputs_and_terms(
                variables, pad_batch(inputs, self._batch_size), pad_batch(targets, self._batch_size)
            )
        )
        return _RestoredBatch(inputs, outputs[: len(inputs)], targets, terms)


def _compare_patch(batch: _RestoredBatch, row: int) -> _Comparison:
    target = batch.targets[row, None]
    terms = {name: float(values[row]) for name, values in batch.terms.items()}
    return _Comparison(measure(batch.outputs[row, None], target) | terms, measure(batch.inputs[row, None], target))


class ScanEvaluator:
    """The evaluator of whole scans. It reports each scan's scores, and draws the middle slices of the first few."""

    def __init__(self, config: ConfigDict, split: str):
        self._metric = config.test.metric
        self._settings = PairSettings.from_config(config)
        self._pairs = list_pairs(config.data, split)
        self._restorer = Restorer(config)
        for pair in self._pairs:
            pair.read(self._settings)  # A bad file is reported now, rather than after training.

    def __call__(self, variables: Variables) -> Evaluation:
        return self._score(lambda variables, pair, scan: self._restorer.restore_scan(variables, scan.slices), variables)

    def score_folder(self, folder: Path) -> Evaluation:
        def read_prediction(_: Variables, pair: Pair, scan: Scan) -> np.ndarray:
            path = folder / pair.name
            output = read_scan(path, self._settings.scan, scan.window).slices
            require_same_shape(path, output, pair.target, scan.slices)
            return output

        return self._score(read_prediction, {})

    def _score(self, get_output: Callable[[Variables, Pair, Scan], np.ndarray], variables: Variables) -> Evaluation:
        pictures: dict[str, np.ndarray] = {}

        def compare_scan(variables: Variables, index: int) -> _Comparison:
            scan, target = self._pairs[index].read(self._settings)
            output = get_output(variables, self._pairs[index], scan)
            if len(pictures) < MAX_DRAWN:
                middle = [len(target) // 2]
                pictures[f"scan{index}"] = draw_comparison(scan.slices[middle], output[middle], target[middle])
            return _Comparison(measure(output, target), measure(scan.slices, target))

        comparisons = [_Comparison(*fields) for fields in spread(compare_scan, variables, range(len(self._pairs)))]

        evaluation = _summarise(comparisons, self._metric)
        evaluation.pictures.update(pictures)
        for pair, comparison in zip(self._pairs, comparisons, strict=True):
            evaluation.cases.append({"scan": pair.name, **_summarise([comparison], self._metric).scores})
        return evaluation
