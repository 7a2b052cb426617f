"""Scores at the labels' own size, against the commonest class and a constant depth; and the losses, uncropped."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Batch, Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.paths import as_path
from jaxtrain.recipes.segdepth import metrics, pictures
from jaxtrain.recipes.segdepth.data import Needs, alike, cache_ahead, make_sample, require_sound_labels
from jaxtrain.recipes.segdepth.disparity import StoredDisparity
from jaxtrain.recipes.segdepth.inference import Prediction, at_size, finest
from jaxtrain.recipes.segdepth.layouts import Still, list_stills, read_labels
from jaxtrain.recipes.segdepth.model import infer
from jaxtrain.recipes.segdepth.objective import direct_terms, network_inputs
from jaxtrain.trees import Variables


def deciding_metric(config: ConfigDict) -> str:
    weights = config.loss.weights
    if weights.segmentation:
        return "miou"
    if not config.data.root:
        return "abs_rel"  # Only generated scenes have true depth.
    return "loss_mono" if weights.mono else "loss_pseudo_depth"


def _forward(config: ConfigDict, variables: Variables, sample: Batch) -> tuple[Any, dict]:
    sample = jax.tree.map(lambda x: x[None], sample)
    outputs, motions = infer(config, variables, *network_inputs(sample))
    return finest(outputs), direct_terms(config, sample, outputs, motions, None, None)


class Evaluator:
    def __init__(self, config: ConfigDict):
        weights, stills = config.loss.weights, list_stills(config.data, config.data.split)
        if weights.segmentation:
            require_sound_labels(config.data, stills := [still for still in stills if still.labels])
        else:
            stills = [still._replace(labels=None) for still in stills if still.has_neighbours or not weights.mono]
        if not stills:
            lacking = "labels" if weights.segmentation else "neighbouring frames"
            raise NothingToScore(f"No image of data.split={config.data.split} in {config.data.root} has {lacking}.")
        self._config, self._stills, self._forward = config, stills, jax.jit(partial(_forward, config))
        # The other scores need no depth teacher, which may be gone by now.
        teaches = weights.pseudo_depth and config.disparity.weights and as_path(config.disparity.weights).exists()
        self._stored = StoredDisparity(config) if teaches else None
        cache_ahead(config, self._stored, stills)

    def __call__(self, variables: Variables) -> Evaluation:
        config, weights, variables = self._config, self._config.loss.weights, jax.device_put(variables)
        neighbours = bool(weights.mono) and all(still.has_neighbours for still in self._stills)

        def predicted(still: Still, size: tuple[int, ...]) -> tuple[Prediction, dict[str, float]]:
            sample = make_sample(config, still, Needs(bool(still.labels), neighbours, self._stored))
            (logits, disparity), terms = self._forward(variables, sample)
            return at_size(config, logits, disparity, size), {f"loss_{name}": float(x) for name, x in terms.items()}

        return self._rated(predicted)

    def score_folder(self, folder: Path) -> Evaluation:
        def saved(still: Still, size: tuple[int, ...]) -> tuple[Prediction, dict[str, float]]:
            labels = read_labels(path := folder / "labels" / f"{still.name}.png", len(self._config.data.classes))
            if not alike(labels.shape, size) or labels.max() >= len(self._config.data.classes):
                raise UsageError(
                    f"{path} must give a class to every pixel, in the shape of its {size[1]}x{size[0]} truth."
                )
            labels = cv2.resize(labels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            return Prediction(labels, None), {}

        if not self._config.loss.weights.segmentation:
            raise UsageError("--mode=score rates labels, and this config learns only depth.")
        return self._rated(saved)

    def _rated(self, predicted: Callable[[Still, tuple[int, ...]], tuple[Prediction, dict[str, float]]]) -> Evaluation:
        config, classes = self._config, self._config.data.classes
        matrix, rows, shown = np.zeros((len(classes),) * 2, int), [], list[list[np.ndarray]]()
        for still in multihost.share(self._stills):
            truth = still.labels() if still.labels else None
            prediction, scores = predicted(still, (still.frame(0) if truth is None else truth).shape[:2])
            if truth is not None and prediction.labels is not None:
                matrix += metrics.confusion(truth, prediction.labels, len(classes))
            if still.depth and prediction.depth is not None:
                guesses = {"abs_rel": prediction.depth, "constant_abs_rel": np.ones(1)}
                scores |= {name: metrics.abs_rel(x, still.depth()) for name, x in guesses.items()}
            rows.append(scores)
            shown += [pictures.row(config, still, truth, prediction)] if len(shown) < config.test.pictures else []
        rows = [row for part in multihost.gather(rows) for row in part]
        scores = mean_scores(rows)
        if not config.loss.weights.segmentation:
            return Evaluation(scores, scores.get("constant_abs_rel"), pictures=pictures.sheets(shown))
        matrix = np.sum(multihost.gather(matrix.tolist()), 0)
        each = metrics.by_class(matrix)
        cases: list = [
            {"class": name, **{key: float(x[i]) for key, x in each.items()}} for i, name in enumerate(classes)
        ]
        baseline = metrics.label_scores(metrics.commonest_class(matrix))["miou"]
        scores, details = metrics.label_scores(matrix) | scores, {"confusion": matrix.tolist()}
        return Evaluation(
            scores,
            baseline,
            details=details,
            pictures=pictures.sheets(shown),
            cases=cases,
            badness=lambda case: -case["iou"],
        )
