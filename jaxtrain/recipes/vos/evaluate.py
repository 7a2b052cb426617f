"""Scoring a model, or saved masks, on held-out videos."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from pathlib import Path

import numpy as np
from tqdm import tqdm

from jaxtrain.data.images import object_ids, read_mask
from jaxtrain.engine.task import Evaluation, Pictures, Variables
from jaxtrain.errors import UsageError, some
from jaxtrain.recipes.vos.metrics import frame_scores, summarise
from jaxtrain.recipes.vos.pictures import comparison
from jaxtrain.recipes.vos.predict import track_video
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.recipes.vos.videos import Video

log = logging.getLogger(__name__)
_PICTURED_VIDEOS, _PICTURED_FRAMES = 8, 5
ObjectScores = dict[str, np.ndarray]  # `<video>_<id>` -> J and F of each frame, (frames, 2).


def scored_times(video: Video) -> list[int]:
    """As in DAVIS, neither the given frame nor the video's last one counts."""
    return [time for time in video.labelled[1:] if time < len(video.frame_names) - 1]


def _scorable(videos: Sequence[Video]) -> tuple[list[Video], list[str]]:
    """The videos that can be scored, and the names of the others."""
    usable = {
        video.name: video for video in videos if scored_times(video) and object_ids(video.mask(video.labelled[0]))
    }
    unscored = [video.name for video in videos if video.name not in usable]
    need = "an object in its first mask, and another mask before its last frame"
    if not usable:
        raise UsageError(f"None of the videos ({some(unscored)}) can be scored: each needs {need}.")
    if unscored:
        log.warning("Unscored: %s. A video needs %s.", some(unscored), need)
    return list(usable.values()), unscored


def _object_scores(video: Video, predictions: Iterable[tuple[int, np.ndarray]]) -> ObjectScores:
    """From the labels of at least the scored frames."""
    objects, scored = object_ids(video.mask(video.labelled[0])), set(scored_times(video))
    scores = [frame_scores(video.mask(time), labels, objects) for time, labels in predictions if time in scored]
    return {f"{video.name}_{label}": np.array(scores)[:, index] for index, label in enumerate(objects)}


class Evaluator:
    """Tracks each video from its first mask. The baseline copies that mask to every frame."""

    def __init__(self, videos: Sequence[Video], make_tracker: Callable[[Variables], Tracker]):
        self._videos, self._unscored = _scorable(videos)
        self._make_tracker = make_tracker

    @cached_property
    def _baseline(self) -> float:
        objects: ObjectScores = {}
        for video in self._videos:
            objects |= _object_scores(video, zip(scored_times(video), repeat(video.mask(video.labelled[0]))))
        return summarise(objects).scores["J&F"]

    def __call__(self, variables: Variables) -> Evaluation:
        objects: ObjectScores = {}
        pictures: Pictures = {}
        for video in tqdm(self._videos, "Evaluating", unit="video", leave=False, disable=None):
            spread = np.linspace(0, len(video.labelled) - 1, _PICTURED_FRAMES).round().astype(int)
            shown: dict = dict.fromkeys(video.labelled[index] for index in spread)
            masks = track_video(self._make_tracker(variables), video, video.labelled[:1])
            objects |= _object_scores(video, _keeping(enumerate(masks), shown))
            if len(pictures) < _PICTURED_VIDEOS:
                frames, truth = ([read(time) for time in shown] for read in (video.frame, video.mask))
                pictures[Path(video.name).name] = comparison(frames, truth, list(shown.values()))
        result = _with_unscored(summarise(objects), self._unscored)
        return replace(result, baseline=self._baseline, pictures=pictures)


def _keeping(predictions: Iterable[tuple[int, np.ndarray]], wanted: dict) -> Iterable[tuple[int, np.ndarray]]:
    """Passes the predictions on, and fills in those that `wanted` has a key for."""
    for time, labels in predictions:
        if time in wanted:
            wanted[time] = labels
        yield time, labels


def _with_unscored(evaluation: Evaluation, unscored: list[str]) -> Evaluation:
    return replace(evaluation, details=evaluation.details | {"unscored": unscored})


def score_files(videos: Sequence[Video], folder: Path) -> Evaluation:
    """Scores `<folder>/<video>/<frame>.png`, also below the `Annotations/480p` that `predict` writes."""
    if not folder.is_dir():
        raise UsageError(f"--input={folder} is not a folder.")
    folder = next(path for path in (folder / "Annotations" / "480p", folder / "Annotations", folder) if path.is_dir())
    videos, unscored = _scorable(videos)
    files: Mapping[str, dict[int, Path]] = {
        video.name: {time: folder / video.name / f"{video.frame_names[time]}.png" for time in scored_times(video)}
        for video in videos
    }
    if missing := [str(path) for paths in files.values() for path in paths.values() if not path.is_file()]:
        raise UsageError(f"Predictions are missing: {some(missing, 3)}.")
    objects: ObjectScores = {}
    for video in tqdm(videos, "Scoring", unit="video", leave=False, disable=None):
        shape = video.mask(video.labelled[0]).shape
        objects |= _object_scores(video, ((time, _read(path, shape)) for time, path in files[video.name].items()))
    return _with_unscored(summarise(objects), unscored)


def _read(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    labels = read_mask(path)
    if labels.shape != shape:
        raise UsageError(f"{path} has the height and width {labels.shape}, but the true mask has {shape}.")
    return labels
