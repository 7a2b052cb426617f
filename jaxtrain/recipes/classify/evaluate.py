"""Scoring a classifier, or saved predictions, on the held-out split."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.recipes.classify import metrics
from jaxtrain.recipes.classify.losses import criterion, soft_targets
from jaxtrain.recipes.classify.pictures import SHOWN, labelled_sheet
from jaxtrain.recipes.classify.predict import Predictor, read_predictions
from jaxtrain.reports import plots
from jaxtrain.trees import Variables

_MOST_CLASSES_IN_A_MATRIX = 2000


class Evaluator:
    """The baseline gives every image the same answer."""

    def __init__(self, config: ConfigDict):
        self._config, self._predictor = config, Predictor(config)
        self._images = LabelledImages.of_split(config.data, config.data.split)
        self._losses = jax.jit(lambda outputs, targets: criterion(config)(outputs, soft_targets(config.data, targets)))

    def __call__(self, variables: Variables) -> Evaluation:
        config, entries, size = self._config, range(len(self._images)), self._config.test.batch_size
        # Whole batches are shared out, so that batch statistics are the same in any number of processes.
        own = [entry for first in multihost.share(entries[::size]) for entry in entries[first : first + size]]
        variables, results, loss = jax.device_put(variables), list[tuple](), 0.0
        for batch in self._images.batches(size, own):
            outputs = self._predictor(variables, batch["image"])
            loss += float(np.mean(self._losses(outputs, batch["target"]))) * len(outputs) / len(entries)
            results += zip(metrics.decide(config.data.kind, outputs).tolist(), batch["target"].tolist(), strict=True)
        everyones = multihost.gather_in_order(list(zip(own, results, strict=True)))
        predicted, targets = map(np.array, zip(*everyones, strict=True))

        result = self._rated(predicted, targets)
        shown = np.random.default_rng(0).permutation(len(entries))[:SHOWN].tolist()
        images = [image for batch in self._images.batches(size, shown) for image in batch["image"]]
        result.pictures["examples"] = labelled_sheet(config, images, predicted[shown], targets[shown])
        return replace(result, scores=result.scores | {"loss": sum(multihost.gather(loss))})

    def score_file(self, path: Path) -> Evaluation:
        return self._rated(read_predictions(self._config, path, self._images.names), self._images.targets)

    def _rated(self, predicted: np.ndarray, targets: np.ndarray) -> Evaluation:
        config, classes = self._config, self._config.data.classes
        trivial = metrics.scores(config, metrics.best_constant(config.data.kind, targets), targets)
        result = Evaluation(metrics.scores(config, predicted, targets), baseline=next(iter(trivial.values())))
        if config.data.kind != "regression":
            counts = metrics.class_counts(predicted, targets, len(classes)).T.tolist()
            result.details["per_class"] = {
                name: {"precision": metrics.ratio(right, found), "recall": metrics.ratio(right, true), "count": true}
                for name, (right, found, true) in zip(classes, counts, strict=True)
            }
            cases = [{"class": name, **own} for name, own in result.details["per_class"].items() if own["count"]]
            result = replace(result, cases=cases, badness=lambda case: -case["recall"])
        if targets.ndim == 1 and len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
            pairs = np.bincount(targets * len(classes) + predicted, minlength=len(classes) ** 2)
            result.pictures["confusion"] = plots.confusion_matrix(pairs.reshape(len(classes), -1), classes)
        return result
