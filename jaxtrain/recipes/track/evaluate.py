"""Scoring a model, or saved results, on the held-out split."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.boxes.precision import COCO_METRICS
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.track import losses, metrics, pictures
from jaxtrain.recipes.track.data import Examples
from jaxtrain.recipes.track.heads import loss_weights
from jaxtrain.recipes.track.inference import Follower
from jaxtrain.recipes.track.layouts.listing import (
    list_split,
    require_sensors,
    result_format,
    scores_training_data,
    with_classes,
)
from jaxtrain.recipes.track.layouts.records import Dataset, Results
from jaxtrain.recipes.track.model import CenterTrack
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.trees import Variables

METRICS = (*metrics.TRACK_METRICS, *COCO_METRICS[:3], "pose_AP", "depth_error", "loss")


def held_out(config: ConfigDict) -> Dataset:
    dataset = with_classes(list_split(config, training=False), config.data.classes)
    require_sensors(config, dataset)
    return dataset


def is_tracking(config: ConfigDict, dataset: Dataset) -> bool:
    """Otherwise it is detection. MOT's and KITTI's result files have ids, so there even a detector tracks."""
    return dataset.has_videos and ("tracking" in config.model.heads or dataset.layout in ("mot", "kitti"))


def run_on(
    config: ConfigDict, follower: Follower, variables: Variables, dataset: Dataset, places: Sequence[int]
) -> Results:
    """On the videos at those places."""
    tracking, variables, results = is_tracking(config, dataset), jax.device_put(variables), []
    for place in tqdm(places, leave=False, disable=None, delay=2):
        frames = ((frame, frame.read()) for frame in dataset.videos[place].frames)
        found = (objects for _, _, objects in follower(variables, frames, tracking))
        results.append([objects.only(np.isin(objects["label"], dataset.labels)) for objects in found])
    return results


class Evaluator:
    """The baseline reports nothing or, where depth is the metric, the true boxes at the median depth."""

    def __init__(self, config: ConfigDict, follower: Follower):
        self._config, self._follower, self._dataset = config, follower, held_out(config)
        self._trained_on = scores_training_data(config.data)
        self._true = [frame.objects for frame in self._dataset.frames]
        if all(objects["ignored"].all() for objects in self._true):
            raise NothingToScore(f"{self._dataset.origin} has no objects in data.split={config.data.split}.")
        self._tracking, self._heads = is_tracking(config, self._dataset), loss_weights(config)
        given = ["loss", *(metrics.TRACK_METRICS if self._tracking else COCO_METRICS[:3])]
        given += ["pose_AP"] * ("hps" in self._heads and "joints" in self._true[0])
        given += ["depth_error"] * (self._heads.keys() >= {"dep", "dim", "rot"} and "depth" in self._true[0])
        if (metric := config.test.metric) not in given:
            raise UsageError(
                f"test.metric={metric} does not fit {self._dataset.origin}. Choose from: {', '.join(given)}."
            )
        self._require_ids(self._true, self._dataset.origin)
        self._baseline = self._trivial_score()  # Now, so that a missing extra shows before training.
        self._losses = _validation_losses(config, self._dataset) if config.test.metric == "loss" else None

    def __call__(self, variables: Variables) -> Evaluation:
        places = multihost.share(range(len(self._dataset.videos)))
        results = run_on(self._config, self._follower, variables, self._dataset, places)
        if jax.process_count() > 1:
            own = [(place, [x.as_json() for x in found]) for place, found in zip(places, results, strict=True)]
            results = [list(map(Objects.from_json, found)) for found in multihost.gather_in_order(own)]
        scores, cases = self._scores(results)
        scores |= self._losses(variables) if self._losses else {}
        sheets = pictures.sheets(self._config, self._dataset, results)
        return Evaluation(scores, self._baseline, on_training_data=self._trained_on, cases=cases, pictures=sheets)

    def score_files(self, path: Path) -> Evaluation:
        results = result_format(self._dataset).read_results(self._config, path, self._dataset)
        self._require_ids([objects for video in results for objects in video], path)
        scores, cases = self._scores(results)
        return Evaluation(scores, self._baseline, on_training_data=self._trained_on, cases=cases)

    def _require_ids(self, tables: list[Objects], origin: object) -> None:
        if self._tracking and len(ids := np.concatenate([objects["id"] for objects in tables])) and (ids < 0).all():
            raise UsageError(f"{origin} has no track ids, so tracks cannot be scored.")

    def _scores(self, results: Results) -> tuple[dict[str, float], metrics.Cases]:
        found, classes = [objects for video in results for objects in video], self._config.data.classes
        if self._tracking:
            scores, cases = metrics.track_scores(self._dataset, results)
        else:
            scores, per_class = metrics.precision(self._true, found, len(classes))
            cases = [{"class": name, "AP": x} for name, x in zip(classes, per_class, strict=True) if x is not None]
        if "joints" in found[0] and "joints" in self._true[0]:
            scores |= metrics.precision(self._true, found, len(classes), poses=True)[0]
        if "dep" in self._heads and "depth" in found[0] and "depth" in self._true[0]:
            scores |= metrics.depth_scores(
                self._true, [x.only(x["score"] > self._config.test.threshold) for x in found]
            )
        return scores, cases

    def _trivial_score(self) -> float | None:
        if (metric := self._config.test.metric) == "depth_error":
            median = np.nanmedian(np.concatenate([objects["depth"] for objects in self._true]))
            return metrics.depth_scores(self._true, [x.having(depth=np.full(x.count, median)) for x in self._true])[
                metric
            ]
        nothing = self._true[0].only(slice(0)).having(score=np.zeros(0))
        return self._scores([[nothing] * len(video.frames) for video in self._dataset.videos])[0].get(metric)


def _validation_losses(config: ConfigDict, dataset: Dataset) -> Callable[[Variables], dict[str, float]]:
    """The mean over the frames, one at a time, with the recipe's own weights."""
    examples, rng = Examples(config, dataset, training=False), np.random.default_rng(0)

    @jax.jit
    def of_example(variables: Variables, example: dict[str, Any]) -> dict[str, Any]:
        batch = jax.tree.map(lambda x: x[None], example)
        stages: Any = CenterTrack(config).apply(variables, batch)
        loss = losses.weighted(config, stages, batch)
        return {"loss": loss.value, **loss.metrics}

    def means(variables: Variables) -> dict[str, float]:
        own = [of_example(variables, examples.example(x, rng)) for x in multihost.share(range(len(examples)))]
        rows = [row for part in multihost.gather(jax.tree.map(float, own)) for row in part]
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}

    return means
