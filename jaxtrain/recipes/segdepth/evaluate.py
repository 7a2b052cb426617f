"""Scores labels and depth at the ground truth's size, and reports the losses on uncropped images.

The baselines are to predict the most frequent class, and a constant depth.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Lock

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.parallel.spread import spread
from jaxtrain.engine.task import Batch, Case, Evaluation, Pictures
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.paths import as_path
from jaxtrain.recipes.segdepth import metrics
from jaxtrain.recipes.segdepth.data import check_labels, labelled_records, same_aspect_ratio
from jaxtrain.recipes.segdepth.disparity import DisparityCache
from jaxtrain.recipes.segdepth.inference import ImageMaps, Prediction, decode_prediction, first_image_maps
from jaxtrain.recipes.segdepth.layouts import ImageRecord, list_records
from jaxtrain.recipes.segdepth.mask_files import read_mask
from jaxtrain.recipes.segdepth.model import run_inference
from jaxtrain.recipes.segdepth.objective import LossSettings, network_inputs, sample_terms
from jaxtrain.recipes.segdepth.pictures import draw_evaluation_row
from jaxtrain.recipes.segdepth.samples import SampleContents, SampleSettings, make_sample, resize_labels
from jaxtrain.reports.drawing import tile_rows
from jaxtrain.trees import Variables

Scores = dict[str, float]
# From the variables, a record and a size (height, width) to the prediction at that size, and the image's losses.
_Predict = Callable[[Variables, ImageRecord, tuple[int, ...]], tuple[Prediction, Scores]]


def main_metric(config: ConfigDict) -> str:
    """Returns the score that ranks checkpoints."""
    weights = config.loss.weights
    if weights.segmentation:
        return "miou"
    if not config.data.root:
        return "abs_rel"  # Only generated scenes have ground-truth depth.
    return "loss_mono" if weights.mono else "loss_pseudo_depth"


class Evaluator:
    """Scores a model, or a folder of predicted masks, on the held-out images."""

    def __init__(self, config: ConfigDict):
        self._records = _list_scorable_records(config)
        self._classes = config.data.classes
        self._max_pictures = config.test.pictures
        self._sample_settings = SampleSettings.from_config(config)
        self._settings = LossSettings.from_config(config)
        self._forward = jax.jit(partial(_forward, self._settings))

        weights = self._settings.weights
        has_neighbours = all(record.has_neighbours for record in self._records)
        self._contents = SampleContents(
            labels=bool(weights.segmentation),
            neighbours=bool(weights.mono) and has_neighbours,
            disparity=_open_disparity_cache(config, self._records),
        )

    def __call__(self, variables: Variables) -> Evaluation:
        def predict(variables: Variables, record: ImageRecord, size: tuple[int, ...]) -> tuple[Prediction, Scores]:
            maps, terms = self._forward(variables, make_sample(self._sample_settings, record, self._contents))
            losses = {f"loss_{name}": float(term) for name, term in terms.items()}
            return decode_prediction(maps, size, self._settings.mono.depths), losses

        return self._evaluate(predict, variables)

    def score_folder(self, folder: Path) -> Evaluation:
        if not self._settings.weights.segmentation:
            raise UsageError("--mode=score rates labels, and this config learns only depth.")

        def read_prediction(_: Variables, record: ImageRecord, size: tuple[int, ...]) -> tuple[Prediction, Scores]:
            path = folder / "labels" / f"{record.name}.png"
            labels = read_mask(path, len(self._classes))
            if not same_aspect_ratio(labels.shape, size) or labels.max() >= len(self._classes):
                raise UsageError(
                    f"{path} must give a class to every pixel, in the shape of its {size[1]}x{size[0]} truth."
                )
            return Prediction(resize_labels(labels, size), depth=None), {}

        return self._evaluate(read_prediction, {})

    def _evaluate(self, predict: _Predict, variables: Variables) -> Evaluation:
        class_count = len(self._classes)
        local_confusion = np.zeros((class_count, class_count), int)
        adding = Lock()  # Each device scores its images in a thread.
        picture_rows: list[list[np.ndarray]] = []

        def score_image(variables: Variables, record: ImageRecord) -> Scores:
            true_labels = record.read_labels() if record.read_labels else None
            size = record.read_frame(0).shape[:2] if true_labels is None else true_labels.shape
            prediction, scores = predict(variables, record, size)
            if true_labels is not None and prediction.labels is not None:
                image_confusion = metrics.confusion_matrix(true_labels, prediction.labels, class_count)
                with adding:
                    local_confusion[:] += image_confusion
            if record.read_depth and prediction.depth is not None:
                scores |= metrics.depth_scores(prediction.depth, record.read_depth())
            if len(picture_rows) < self._max_pictures:
                cell_size = self._sample_settings.size
                picture_rows.append(draw_evaluation_row(record, true_labels, prediction, class_count, cell_size))
            return scores

        means = mean_scores(spread(score_image, variables, self._records))
        pictures = {"images": tile_rows(picture_rows)} if picture_rows else {}
        if not self._settings.weights.segmentation:
            return Evaluation(
                means, means.get("constant_abs_rel"), baseline_method="predicting a constant depth", pictures=pictures
            )
        confusion = np.sum(multihost.gather(local_confusion.tolist()), 0)
        return self._segmentation_evaluation(confusion, means, pictures)

    def _segmentation_evaluation(self, confusion: np.ndarray, other_scores: Scores, pictures: Pictures) -> Evaluation:
        per_class = metrics.per_class_scores(confusion)
        cases: list[Case] = []
        for label, class_name in enumerate(self._classes):
            class_scores = {name: float(values[label]) for name, values in per_class.items()}
            cases.append({"class": class_name, **class_scores})
        return Evaluation(
            scores=metrics.segmentation_scores(confusion) | other_scores,
            baseline=metrics.segmentation_scores(metrics.majority_class_confusion(confusion))["miou"],
            baseline_method="always predicting the most common class",
            details={"confusion": confusion.tolist()},
            pictures=pictures,
            cases=cases,
            badness=lambda case: -case["iou"],
        )


def _forward(settings: LossSettings, variables: Variables, sample: Batch) -> tuple[ImageMaps, dict[str, Array]]:
    batch = jax.tree.map(lambda array: array[None], sample)
    outputs, poses = run_inference(settings.model, variables, *network_inputs(batch))
    return first_image_maps(outputs), sample_terms(settings, batch, outputs, poses, noise_keys=None, axis=None)


def _list_scorable_records(config: ConfigDict) -> list[ImageRecord]:
    """Returns the held-out images that have what the main metric needs."""
    weights = config.loss.weights
    records = list_records(config.data, config.data.split)
    if weights.segmentation:
        records = labelled_records(records)
        check_labels(config.data, records)
    else:
        records = [record.without_labels() for record in records if record.has_neighbours or not weights.mono]
    if not records:
        missing = "labels" if weights.segmentation else "neighbouring frames"
        raise NothingToScore(f"No image of data.split={config.data.split} in {config.data.root} has {missing}.")
    return records


def _open_disparity_cache(config: ConfigDict, records: list[ImageRecord]) -> DisparityCache | None:
    """Returns the cache that `loss_pseudo_depth` needs. If its weights are gone, only that score is left out."""
    source = config.disparity.weights
    if not (config.loss.weights.pseudo_depth and source and as_path(source).exists()):
        return None
    cache = DisparityCache(config)
    if config.disparity.ahead:
        cache.precompute(records, config.data.size)
    return cache
