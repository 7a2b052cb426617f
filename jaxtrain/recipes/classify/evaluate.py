"""Scores a classifier, or saved predictions, on the held-out split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.engine.parallel.spread import spread_shares
from jaxtrain.engine.task import Evaluation
from jaxtrain.recipes.classify import metrics
from jaxtrain.recipes.classify.losses import LossSettings, evaluation_losses
from jaxtrain.recipes.classify.pictures import draw_predictions
from jaxtrain.recipes.classify.predict import Predictor, read_predictions
from jaxtrain.reports import plots
from jaxtrain.trees import Variables

_MAX_CONFUSION_CLASSES = 2000
_DRAWN_EXAMPLES = 40


class Evaluator:
    """The evaluator of the held-out split. Its baseline gives every image the same answer."""

    def __init__(self, config: ConfigDict):
        self._config = config
        self._batch_size = config.test.batch_size
        self._predictor = Predictor(config)
        self._images = LabelledImages.of_split(config.data, config.data.split)
        self._losses = jax.jit(partial(evaluation_losses, LossSettings.from_config(config)))

    def __call__(self, variables: Variables) -> Evaluation:
        predicted, targets, loss = self._predict_split(variables)
        evaluation = self._score(predicted, targets)
        evaluation.scores["loss"] = loss
        evaluation.pictures["examples"] = self._draw_examples(predicted, targets)
        return evaluation

    def score_file(self, path: Path) -> Evaluation:
        return self._score(read_predictions(self._config, path, self._images.names), self._images.targets)

    def _predict_split(self, variables: Variables) -> tuple[np.ndarray, np.ndarray, float]:
        """Returns the predictions, the targets and the mean loss of the whole split, gathered from all processes."""
        entries = range(len(self._images))
        batches = [entries[start : start + self._batch_size] for start in entries[:: self._batch_size]]

        # Devices take whole batches, so that batch statistics do not depend on their number.
        def predict(variables: Variables, indices: Sequence[int]) -> Iterator[tuple[int, tuple]]:
            own_entries = [entry for index in indices for entry in batches[index]]
            for index, batch in zip(indices, self._images.batches(self._batch_size, own_entries), strict=True):
                outputs = self._predictor(variables, batch["image"])
                loss = float(np.mean(self._losses(outputs, batch["target"]))) * len(outputs) / len(entries)
                predicted = metrics.to_predictions(self._config.data.kind, outputs)
                yield index, (predicted.tolist(), batch["target"].tolist(), loss)

        predicted, targets, losses = zip(*spread_shares(predict, variables, len(batches)), strict=True)
        return np.concatenate(predicted), np.concatenate(targets), sum(losses)

    def _draw_examples(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        entries = np.random.default_rng(0).permutation(len(self._images))[:_DRAWN_EXAMPLES].tolist()
        images = [image for batch in self._images.batches(self._batch_size, entries) for image in batch["image"]]
        return draw_predictions(self._config, images, predicted[entries], targets[entries])

    def _score(self, predicted: np.ndarray, targets: np.ndarray) -> Evaluation:
        config = self._config
        classes = config.data.classes
        baselines = metrics.compute_scores(config, metrics.baseline_predictions(config.data.kind, targets), targets)
        scores = metrics.compute_scores(config, predicted, targets)
        evaluation = Evaluation(
            scores,
            baseline=next(iter(baselines.values())),
            baseline_method="always predicting the most common target, or the median",
        )
        if config.data.kind != "regression":
            per_class = _per_class_scores(predicted, targets, classes)
            evaluation.details["per_class"] = per_class
            cases = [{"class": name, **row} for name, row in per_class.items() if row["count"]]
            evaluation = replace(evaluation, cases=cases, badness=lambda case: -case["recall"])
        if targets.ndim == 1 and len(classes) <= _MAX_CONFUSION_CLASSES:
            counts = np.bincount(targets * len(classes) + predicted, minlength=len(classes) ** 2)
            evaluation.pictures["confusion"] = plots.confusion_matrix(counts.reshape(len(classes), -1), classes)
        return evaluation


def _per_class_scores(predicted: np.ndarray, targets: np.ndarray, classes: list[str]) -> dict[str, dict[str, float]]:
    counts = metrics.class_counts(predicted, targets, len(classes)).T.tolist()
    per_class = {}
    for name, (true_positives, predicted_count, target_count) in zip(classes, counts, strict=True):
        per_class[name] = {
            "precision": metrics.rounded_ratio(true_positives, predicted_count),
            "recall": metrics.rounded_ratio(true_positives, target_count),
            "count": target_count,
        }
    return per_class
