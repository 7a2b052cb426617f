"""Running a classifier over images, and `predictions.csv`."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.labelled.listing import list_split, list_unlabelled
from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.data.labelled.targets import SEPARATOR, Label, encode
from jaxtrain.data.ragged import filled
from jaxtrain.data.tables import as_written, read_table, write_table
from jaxtrain.engine.task import Program, Request, pixels
from jaxtrain.errors import UsageError, some
from jaxtrain.nn.behaviour import normalising_by
from jaxtrain.nn.imagenet import normalised
from jaxtrain.recipes.classify.metrics import decide
from jaxtrain.recipes.classify.model import make_model, transformed
from jaxtrain.trees import Variables

FILE = "predictions.csv"


def _outputs(config: ConfigDict, variables: Variables, images: Array) -> Array:
    with normalising_by("batch") if config.test.batch_statistics else nullcontext():
        outputs, _ = make_model(config).apply(variables, normalised(images))
    return transformed(config, "model.test_outputs", outputs)


class Predictor:
    def __init__(self, config: ConfigDict):
        self._config, self._forward = config, jax.jit(partial(_outputs, config))

    def __call__(self, variables: Variables, images: np.ndarray) -> np.ndarray:
        """RGB uint8 (B, H, W, 3), no more than `test.batch_size` -> outputs (B, K)."""
        test = self._config.test
        batch = images if test.batch_statistics else filled(images, test.batch_size)
        return np.asarray(self._forward(variables, batch))[: len(images)]


def cells(config: ConfigDict, predicted: np.ndarray) -> list:
    """One prediction as it is written: a class, several of them in one cell, or a number for each quantity."""
    if config.data.kind == "regression":
        return [float(f"{value:.6g}") for value in predicted]
    chosen = np.flatnonzero(predicted) if config.data.kind == "multilabel" else [predicted]
    return [SEPARATOR.join(_written_class(config, int(index)) for index in chosen)]


def _written_class(config: ConfigDict, index: int) -> str:
    first = config.test.number_classes_from
    return config.data.classes[index] if first < 0 else str(first + index)


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """On an image or a folder of them, or else on the held-out split."""
    request.refuse_mask()
    request.destination.require_free([FILE])
    listing = list_unlabelled(request.input) if request.input else list_split(config.data, config.data.split)
    images, predictor = LabelledImages(config.data, listing._replace(labels=[])), Predictor(config)
    variables = jax.device_put(variables)
    outputs = np.concatenate([predictor(variables, batch["image"]) for batch in images.batches(config.test.batch_size)])
    decided = zip(images.names, decide(config.data.kind, outputs), strict=True)
    write_table(request.output / FILE, ([name, *cells(config, predicted)] for name, predicted in decided))


def read_predictions(config: ConfigDict, path: Path, names: Sequence[str]) -> np.ndarray:
    """Of the named images, in the form of the targets."""
    path, known = path / FILE if path.is_dir() else path, set(names)
    found = {}
    for where, (name, *values) in read_table(path, lambda name: as_written(name) in known):
        if as_written(name) in found:
            raise UsageError(f"{where}: {name!r} has an earlier row too.")
        found[as_written(name)] = Label(where, list(map(as_written, values)))
    if missing := [name for name in names if name not in found]:
        raise UsageError(f"{path} has no row for {some(missing)}.")
    classes = [_written_class(config, index) for index in range(len(config.data.classes))]
    return encode(config.data.kind, [found[name] for name in names], [], classes)


def programs(config: ConfigDict, variables: Variables) -> dict[str, Program]:
    images = pixels(config.export.batch_size, config.data.size, config.data.size, 3)
    return {"outputs": Program(partial(_outputs, config, variables), (images,))}
