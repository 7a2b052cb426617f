"""Scoring a model, or saved results, on the held-out split."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.engine.parallel.spread import spread, spread_shares
from jaxtrain.engine.task import Case, Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.track.data import TrackingSource
from jaxtrain.recipes.track.detection_metrics import BOX_METRICS, box_scores, depth_scores, pose_scores
from jaxtrain.recipes.track.heads import BOX_3D_HEADS, head_weights
from jaxtrain.recipes.track.inference import Predictor
from jaxtrain.recipes.track.layouts.listing import (
    evaluates_on_training_data,
    list_split,
    require_sensors,
    result_layout,
    with_model_classes,
)
from jaxtrain.recipes.track.layouts.records import Dataset, Results
from jaxtrain.recipes.track.losses import LossSettings, weighted_loss
from jaxtrain.recipes.track.model import CenterTrack, ModelSettings
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.recipes.track.pictures import draw_contact_sheets
from jaxtrain.recipes.track.tracking_metrics import TRACKING_METRICS, tracking_scores
from jaxtrain.trees import Variables

METRICS = (*TRACKING_METRICS, *BOX_METRICS, "pose_AP", "depth_error", "loss")


def open_held_out_split(config: ConfigDict) -> Dataset:
    dataset = with_model_classes(list_split(config, training=False), config.data.classes)
    require_sensors(config, dataset)
    return dataset


def is_tracking(config: ConfigDict, dataset: Dataset) -> bool:
    """Returns whether results are tracks and not detections. MOT's and KITTI's need ids, even from a detector."""
    return dataset.has_videos and ("tracking" in config.model.heads or dataset.layout in ("mot", "kitti"))


def predict_videos(
    config: ConfigDict, predictor: Predictor, variables: Variables, dataset: Dataset, video_indices: Sequence[int]
) -> Results:
    """Returns the predictions for those videos, without the classes that the data set lacks."""
    tracking = is_tracking(config, dataset)
    variables = jax.device_put(variables)
    results = []
    for index in tqdm(video_indices, leave=False, disable=None, delay=2):
        frames = ((frame, frame.read()) for frame in dataset.videos[index].frames)
        predictions = (objects for _, _, objects in predictor(variables, frames, tracking))
        results.append([objects.select(np.isin(objects["label"], dataset.labels)) for objects in predictions])
    return results


class Evaluator:
    """Computes the tracking or detection scores on `data.split`, and those of poses and depth where they apply."""

    def __init__(self, config: ConfigDict, predictor: Predictor):
        self._config = config
        self._predictor = predictor
        self._dataset = open_held_out_split(config)
        self._on_training_data = evaluates_on_training_data(config.data)
        self._ground_truth = [frame.objects for frame in self._dataset.frames]
        if all(objects["ignored"].all() for objects in self._ground_truth):
            raise NothingToScore(f"{self._dataset.origin} has no objects in data.split={config.data.split}.")
        self._is_tracking = is_tracking(config, self._dataset)
        self._heads = set(head_weights(config))
        self._require_available_metric()
        self._require_track_ids(self._ground_truth, self._dataset.origin)
        self._baseline = self._baseline_score()  # Scoring now reports a missing extra before training starts.
        self._validation_loss = _ValidationLoss(config, self._dataset) if config.test.metric == "loss" else None

    def __call__(self, variables: Variables) -> Evaluation:
        results = self._predict_on_all_devices(variables)
        scores, cases = self._scores(results)
        if self._validation_loss:
            scores |= self._validation_loss(variables)
        pictures = draw_contact_sheets(self._config, self._dataset, results)
        return Evaluation(
            scores,
            self._baseline,
            baseline_method="reporting no objects, or for depth the median",
            on_training_data=self._on_training_data,
            cases=cases,
            pictures=pictures,
        )

    def score_files(self, path: Path) -> Evaluation:
        """Scores result files in the format of the data set's benchmark."""
        results = result_layout(self._dataset).read_results(self._config, path, self._dataset)
        self._require_track_ids([objects for video in results for objects in video], path)
        scores, cases = self._scores(results)
        return Evaluation(scores, self._baseline, on_training_data=self._on_training_data, cases=cases)

    def _predict_on_all_devices(self, variables: Variables) -> Results:
        def predict(variables: Variables, indices: Sequence[int]) -> Iterator[tuple[int, list]]:
            results = predict_videos(self._config, self._predictor, variables, self._dataset, indices)
            return zip(indices, ([objects.to_json() for objects in video] for video in results), strict=True)

        gathered = spread_shares(predict, variables, len(self._dataset.videos))
        return [[Objects.from_json(objects) for objects in video] for video in gathered]

    def _require_available_metric(self) -> None:
        label_columns = self._ground_truth[0].keys()
        available = ["loss", *(TRACKING_METRICS if self._is_tracking else BOX_METRICS)]
        if "hps" in self._heads and "joints" in label_columns:
            available.append("pose_AP")
        if BOX_3D_HEADS.issubset(self._heads) and "depth" in label_columns:
            available.append("depth_error")
        metric = self._config.test.metric
        if metric not in available:
            raise UsageError(
                f"test.metric={metric} does not fit {self._dataset.origin}. Choose from: {', '.join(available)}."
            )

    def _require_track_ids(self, frames: list[Objects], origin: object) -> None:
        if not self._is_tracking:
            return
        ids = np.concatenate([objects["id"] for objects in frames])
        if len(ids) and (ids < 0).all():
            raise UsageError(f"{origin} has no track ids, so tracks cannot be scored.")

    def _scores(self, results: Results) -> tuple[dict[str, float], list[Case]]:
        predictions = [objects for video in results for objects in video]
        classes = self._config.data.classes
        if self._is_tracking:
            scores, cases = tracking_scores(self._dataset, results)
        else:
            scores, class_aps = box_scores(self._ground_truth, predictions, len(classes))
            cases = [{"class": name, "AP": ap} for name, ap in zip(classes, class_aps, strict=True) if ap is not None]

        shared_columns = predictions[0].keys() & self._ground_truth[0].keys()
        if "joints" in shared_columns:
            scores |= pose_scores(self._ground_truth, predictions, len(classes))
        if "depth" in shared_columns and "dep" in self._heads:
            threshold = self._config.test.threshold
            confident = [objects.select(objects["score"] > threshold) for objects in predictions]
            scores |= depth_scores(self._ground_truth, confident)
        return scores, cases

    def _baseline_score(self) -> float | None:
        """Returns the score of predicting nothing or, for depth, the true boxes at the median depth."""
        metric = self._config.test.metric
        if metric == "depth_error":
            median = np.nanmedian(np.concatenate([objects["depth"] for objects in self._ground_truth]))
            guesses = [objects.with_columns(depth=np.full(objects.count, median)) for objects in self._ground_truth]
            return depth_scores(self._ground_truth, guesses)[metric]
        no_objects = self._ground_truth[0].select(slice(0)).with_columns(score=np.zeros(0))
        scores, _ = self._scores([[no_objects] * len(video.frames) for video in self._dataset.videos])
        return scores.get(metric)


class _ValidationLoss:
    """Averages the loss and its terms over the frames, with `loss.weights` whatever `weighting` is."""

    def __init__(self, config: ConfigDict, dataset: Dataset):
        self._source = TrackingSource(config, dataset, training=False)
        network = CenterTrack(ModelSettings.from_config(config))
        self._example_losses = jax.jit(partial(_example_losses, network, LossSettings.from_config(config)))

    def __call__(self, variables: Variables) -> dict[str, float]:
        def losses(variables: Variables, entry: int) -> dict[str, float]:
            example = self._source.example(entry, np.random.default_rng(entry))
            return jax.tree.map(float, self._example_losses(variables, example))

        rows = spread(losses, variables, range(len(self._source)))
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _example_losses(
    network: CenterTrack, settings: LossSettings, variables: Variables, example: dict[str, Any]
) -> dict[str, Any]:
    batch = jax.tree.map(lambda x: x[None], example)
    stages: Any = network.apply(variables, batch)
    loss = weighted_loss(settings, stages, batch)
    return {"loss": loss.value, **loss.metrics}
