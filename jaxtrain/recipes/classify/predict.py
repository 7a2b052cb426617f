"""Runs a classifier on images, and writes and reads `predictions.csv`."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from scipy.special import expit, softmax

from jaxtrain.data.labelled.listing import list_split, list_unlabelled
from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.data.labelled.targets import SEPARATOR, Label, encode, is_multi_hot
from jaxtrain.data.ragged import pad_batch
from jaxtrain.data.tables import read_table, unescape_cell, write_table
from jaxtrain.engine.task import Program, Request, uint8_spec
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.nn.behaviour import use_batch_norm_statistics
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.recipes.classify.metrics import to_predictions
from jaxtrain.recipes.classify.model import ModelSettings, make_model, transform_outputs
from jaxtrain.trees import Variables

PREDICTIONS_FILE = "predictions.csv"
_PROBABILITY = re.compile(r"[01]([.,]\d+)?")


def _forward(settings: ModelSettings, batch_statistics: bool, variables: Variables, images: Array) -> Array:
    """Returns the outputs (B, K) for RGB uint8 images (B, H, W, 3), in inference mode."""
    with use_batch_norm_statistics("batch") if batch_statistics else nullcontext():
        outputs, _ = make_model(settings).apply(variables, imagenet_normalise(images))
    return transform_outputs(outputs, settings.test_outputs, "model.test_outputs")


class Predictor:
    """The classifier's compiled forward pass."""

    def __init__(self, config: ConfigDict):
        self._batch_size = config.test.batch_size
        self._batch_statistics = config.test.batch_statistics
        self._forward = jax.jit(partial(_forward, ModelSettings.from_config(config), self._batch_statistics))

    def __call__(self, variables: Variables, images: np.ndarray) -> np.ndarray:
        """Returns the outputs (B, K) for at most `test.batch_size` RGB uint8 images (B, H, W, 3)."""
        # Padding saves a compilation for a short batch, but would distort the batch's statistics.
        batch = images if self._batch_statistics else pad_batch(images, self._batch_size)
        return np.asarray(self._forward(variables, batch))[: len(images)]


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Writes `predictions.csv` for the image or folder in `--input`, or else for the held-out split."""
    request.refuse_mask()
    request.destination.require_free([PREDICTIONS_FILE])
    listing = list_unlabelled(request.input) if request.input else list_split(config.data, config.data.split)
    images = LabelledImages(config.data, listing._replace(labels=[]))
    predictor = Predictor(config)
    variables = jax.device_put(variables)
    batches = images.batches(config.test.batch_size)
    outputs = np.concatenate([predictor(variables, batch["image"]) for batch in batches])
    rows = (
        [name, *prediction_cells(config, prediction), *_confidence_cells(config, logits)]
        for name, prediction, logits in zip(
            images.names, to_predictions(config.data.kind, outputs), outputs, strict=True
        )
    )
    write_table(request.output / PREDICTIONS_FILE, rows)


def _confidence_cells(config: ConfigDict, logits: np.ndarray) -> list:
    """Returns the `test.top_k` most probable classes, each followed by its probability.

    Where the prediction is a single class, it is the first of these and is not repeated.
    """
    kind = config.data.kind
    if kind == "regression":
        return []
    scores = np.array([0, *logits] if kind == "binary" else logits, float)
    probabilities = expit(scores) if kind == "multilabel" else softmax(scores)
    top = np.argsort(-scores, kind="stable")[: config.test.top_k].tolist()
    cells = [cell for index in top for cell in (_class_text(config, index), round(float(probabilities[index]), 4))]
    return cells if kind == "multilabel" else cells[1:]


def _without_confidences(config: ConfigDict, labels: list[Label]) -> list[Label]:
    """Undoes `_confidence_cells`. A table with a column of 0 and 1 for each class stays as it is."""
    kind = config.data.kind
    fits_classes = all(len(label.cells) <= len(config.data.classes) for label in labels)
    if kind == "regression" or (kind == "multilabel" and fits_classes and is_multi_hot(labels)):
        return labels

    def prediction_alone(cells: Sequence[str]) -> Sequence[str]:
        probabilities = cells[2::2] if kind == "multilabel" else cells[1::2]
        if not (probabilities and all(map(_PROBABILITY.fullmatch, probabilities))):
            return cells
        return cells[:1] if cells[0] else []

    return [Label(label.where, prediction_alone(label.cells)) for label in labels]


def prediction_cells(config: ConfigDict, prediction: np.ndarray) -> list:
    """Returns one prediction's CSV cells: one cell with its class or classes, or a number for each regressed value."""
    if config.data.kind == "regression":
        return [float(f"{value:.6g}") for value in prediction]
    indices = np.flatnonzero(prediction) if config.data.kind == "multilabel" else [prediction]
    return [SEPARATOR.join(_class_text(config, int(index)) for index in indices)]


def _class_text(config: ConfigDict, index: int) -> str:
    """Returns a class as `predictions.csv` spells it: by name, or by number."""
    first_number = config.test.number_classes_from
    return config.data.classes[index] if first_number < 0 else str(first_number + index)


def read_predictions(config: ConfigDict, path: Path, names: Sequence[str]) -> np.ndarray:
    """Reads the saved predictions of the named images, in that order and in the form of the targets."""
    if path.is_dir():
        path = path / PREDICTIONS_FILE
    known_names = set(names)
    labels = {}
    for where, (name, *cells) in read_table(path, lambda name: unescape_cell(name) in known_names):
        if unescape_cell(name) in labels:
            raise UsageError(f"{where}: {name!r} has an earlier row too.")
        labels[unescape_cell(name)] = Label(where, list(map(unescape_cell, cells)))
    if missing := [name for name in names if name not in labels]:
        raise UsageError(f"{path} has no row for {join_first_few(missing)}.")
    classes = [_class_text(config, index) for index in range(len(config.data.classes))]
    return encode(config.data.kind, _without_confidences(config, [labels[name] for name in names]), [], classes)


def export_programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    forward = partial(_forward, ModelSettings.from_config(config), config.test.batch_statistics, variables)
    images = uint8_spec(config.export.batch_size, config.data.size, config.data.size, 3)
    return {"outputs": Program(forward, (images,))}
