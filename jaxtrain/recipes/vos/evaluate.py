"""Scoring a model, or saved masks, on held-out videos."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.ahead import map_ahead
from jaxtrain.data.masks import MaskReader, object_ids
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.parallel.spread import spread
from jaxtrain.engine.task import Evaluation, Pictures
from jaxtrain.errors import NothingToScore, UsageError, join_first_few
from jaxtrain.recipes.vos.benchmark import track_video
from jaxtrain.recipes.vos.data.datasets import held_out_set
from jaxtrain.recipes.vos.data.videos import Video
from jaxtrain.recipes.vos.metrics import frame_scores, summarise
from jaxtrain.recipes.vos.pictures import comparison
from jaxtrain.recipes.vos.sizes import at_height
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_PICTURED_VIDEOS, _PICTURED_FRAMES = 8, 5
_SCORING_THREADS = 4  # For each device. A GPU tracks a frame in less time than one core takes to score it.
Predictions = Iterable[tuple[int, np.ndarray]]  # Frames by their position, with their labels (H, W).
FrameScores = dict[str, list[list[float]]]  # For each object, rows of a frame's position, J and F.


class Evaluator:
    """Scores the held-out videos. The baseline copies the given masks to every later frame."""

    def __init__(self, data: ConfigDict, make_tracker: Callable[..., Tracker]):
        self._data, self._make_tracker, found = data, make_tracker, held_out_set(data)
        self._height, self._trained_on = found.output_height, found.trained_on
        self._videos = [
            video for video in found.videos if video.scored_times and object_ids(video.mask(video.given[0]))
        ]
        scored = {video.name for video in self._videos}
        self._unscored = [video.name for video in found.videos if video.name not in scored]
        need = "an object in its first mask, and a further mask before its last frame"
        if not self._videos:
            raise NothingToScore(
                f"None of the videos ({join_first_few(self._unscored)}) can be scored: each needs {need}."
            )
        if self._unscored:
            log.warning("Unscored: %s. A video needs %s.", join_first_few(self._unscored), need)
        self._unscored += found.unusable

    def __call__(self, variables: Variables) -> Evaluation:
        pictures: Pictures = {}
        seconds: list[float] = []

        def tracked(variables: Variables, video: Video) -> Predictions:
            tracker = self._make_tracker(variables, benchmark=True, output_height=self._height)
            shown = {video.labelled[round(x)] for x in np.linspace(0, len(video.labelled) - 1, _PICTURED_FRAMES)}
            columns = []
            for time, labels in enumerate(track_video(tracker, video, seconds)):
                if time in shown and len(pictures) < _PICTURED_VIDEOS:
                    columns.append((at_height(video.frame(time), self._height), self._truth(video, time), labels))
                yield time, labels
            if columns:
                pictures[video.name.replace("/", "-")] = comparison(*zip(*columns, strict=True))

        result = self._score(tracked, variables, "Evaluating")
        seconds = [time for part in multihost.gather(seconds) for time in part]
        details = result.details | {"fps": 1 / float(np.median(seconds))}  # The median leaves out compilation.
        return replace(
            result,
            baseline=self._baseline,
            baseline_method="copying the given masks to every frame",
            details=details,
            pictures=pictures,
        )

    def score_files(self, folder: Path) -> Evaluation:
        """Scores `<folder>/<video>/<frame>.png`, also below the `Annotations/` that `predict` writes."""
        if not folder.is_dir():
            raise UsageError(f"--input={folder} is not a folder.")
        folder = next(
            path for path in (folder / "Annotations" / "480p", folder / "Annotations", folder) if path.is_dir()
        )

        def files(video: Video) -> dict[int, Path]:
            return {time: folder / video.name / f"{video.frame_names[time]}.png" for time in video.scored_times}

        def saved(_: Variables, video: Video) -> Predictions:
            first, one_mask = self._truth(video, video.given[0]), len(video.given) == 1
            reader = MaskReader(**self._data.masks, own_colours=one_mask and object_ids(first) == [1])
            return ((time, reader(path, first.shape)) for time, path in files(video).items())

        if missing := [str(path) for video in self._videos for path in files(video).values() if not path.is_file()]:
            raise UsageError(f"Predictions are missing: {join_first_few(missing, 3)}.")
        return self._score(saved, {}, "Scoring")

    @cached_property
    def _baseline(self) -> float:
        def copied(_: Variables, video: Video) -> Iterator[tuple[int, np.ndarray]]:
            labels = np.zeros_like(self._truth(video, video.given[0]))
            for time in video.labelled:
                if time in video.given:
                    labels = np.where((mask := self._truth(video, time)) > 0, mask, labels)
                yield time, labels

        return self._score(copied, {}, "Baseline").scores["J&F"]

    def _truth(self, video: Video, time: int) -> np.ndarray:
        return at_height(video.mask(time), self._height)

    def _score(
        self, predict: Callable[[Variables, Video], Predictions], variables: Variables, title: str
    ) -> Evaluation:
        local_count = len(multihost.local_share(self._videos))
        with tqdm(desc=title, total=local_count, unit="video", leave=False, disable=None) as bar:

            def score_video(variables: Variables, video: Video) -> FrameScores:
                objects = self._score_video(video, predict(variables, video))
                bar.update()
                return objects

            parts = spread(score_video, variables, self._videos)
        return self._summary({name: scores for part in parts for name, scores in part.items()})

    def _summary(self, objects: FrameScores) -> Evaluation:
        result = summarise({name: np.array(objects[name])[:, 1:] for name in sorted(objects)})
        timelines: dict[str, dict] = {}
        for case in sorted(result.cases, key=lambda case: case["J&F"]):
            video, _, label = case["object"].rpartition("_")
            times, j, f = np.array(objects[case["object"]]).T
            timelines.setdefault(video, {})[f"object {label}"] = (
                times.astype(int).tolist(),
                ((j + f) / 2).round(3).tolist(),
            )
        details = result.details | {"unscored": self._unscored, "per_frame": timelines}
        return replace(result, on_training_data=self._trained_on, details=details, timelines=timelines)

    def _score_video(self, video: Video, predictions: Predictions) -> FrameScores:
        """Each object is scored in the frames after the one that it is given in, while later frames are predicted."""
        starts = {label: time for time in video.given[::-1] for label in object_ids(video.mask(time))}
        scored = set(video.scored_times)

        def score_frame(prediction: tuple[int, np.ndarray]) -> dict[int, list[float]]:
            time, labels = prediction
            known = sorted(label for label, start in starts.items() if start < time)
            scores = frame_scores(self._truth(video, time), labels, known).tolist()
            return {label: [time, *pair] for label, pair in zip(known, scores, strict=True)}

        objects: FrameScores = {}
        for rows in map_ahead(score_frame, (x for x in predictions if x[0] in scored), _SCORING_THREADS):
            for label, row in rows.items():
                objects.setdefault(f"{video.name}_{label}", []).append(row)
        return objects
