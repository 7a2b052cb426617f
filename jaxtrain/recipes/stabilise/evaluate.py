"""Whole videos in closed loop, against the shaky input; and the loss's terms on held-out samples."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.ahead import alongside
from jaxtrain.data.footage import open_footage
from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Batch, Evaluation
from jaxtrain.errors import UsageError
from jaxtrain.recipes.stabilise import losses
from jaxtrain.recipes.stabilise.data import Samples, Video, open_split, whole_videos
from jaxtrain.recipes.stabilise.metrics import match_errors
from jaxtrain.recipes.stabilise.model import offsets_of
from jaxtrain.recipes.stabilise.pictures import SHOWN, Exposures
from jaxtrain.recipes.stabilise.predict import Stabiliser
from jaxtrain.recipes.stabilise.tracking import JitterComparison
from jaxtrain.trees import Variables

Scores = dict[str, float]
_means = partial(mean_scores, skip_unknown=True)  # Not every frame can be tracked, and not every video has matches.


def _terms(config: ConfigDict, variables: Variables, batch: Batch) -> dict:
    loss = losses.terms_of(config, variables, batch, offsets_of(config, variables, losses.network_input(batch)))
    return {"loss": loss.value, **loss.metrics}


class Evaluator:
    def __init__(self, config: ConfigDict, stabiliser: Stabiliser):
        split = open_split(config.data, config.data.split)
        self._config, self._videos, self._samples = config, whole_videos(config, split), Samples(config, split)
        self._stabiliser, self._terms = stabiliser, jax.jit(partial(_terms, config))

    def __call__(self, variables: Variables) -> Evaluation:
        variables, pictures = jax.device_put(variables), dict[str, np.ndarray]()

        def in_closed_loop(video: Video) -> Scores:
            jitter, exposures, rows = JitterComparison(), Exposures(), []
            steadied = alongside(lambda pairs: self._stabiliser(variables, (x for x, _ in pairs)), video.frames())
            for frame, (_, matches) in steadied:
                exposures.add(frame)
                errors = match_errors(np.asarray(frame.offsets), matches, frame.shaky.shape[:2])
                rows.append(jitter.add(frame.shaky, frame.steady) | {"kept": frame.kept} | errors)
            if len(pictures) < SHOWN:
                pictures[f"video{len(pictures)}"] = exposures.picture()
            return _means(rows)

        evaluation = self._rated(in_closed_loop)
        evaluation.scores.update(self._as_in_training(variables))
        evaluation.scores.setdefault(self._config.test.metric, np.nan)  # No video may be long enough for a sample.
        evaluation.pictures.update(pictures)
        return evaluation

    def score_folder(self, folder: Path) -> Evaluation:
        def saved(video: Video) -> Scores:
            path = folder / video.name
            path, jitter, rows = path if path.is_dir() else path.with_name(f"{path.name}.mp4"), JitterComparison(), []
            for shaky, steady in zip_longest((frame for frame, _ in video.frames()), open_footage(path).frames):
                if np.shape(shaky) != np.shape(steady):
                    raise UsageError(f"{path} differs from the shaky video in its size or its number of frames.")
                rows.append(jitter.add(shaky, steady))
            return _means(rows)

        return self._rated(saved)

    def _rated(self, scores_of: Callable[[Video], Scores]) -> Evaluation:
        own = [(position, scores_of(video)) for position, video in multihost.share(list(enumerate(self._videos)))]
        by_video = multihost.gather_in_order(own)
        scores = {name: x for name, x in _means(by_video).items() if np.isfinite(x) or "jitter" in name}
        cases = [{"video": video.name, **found} for video, found in zip(self._videos, by_video, strict=True)]
        return Evaluation(scores, scores.get(f"input_{self._config.test.metric}"), cases=cases)

    def _as_in_training(self, variables: Variables) -> Scores:
        def terms(number: int) -> Scores:
            sample = self._samples.example(number * len(self._samples) // count, np.random.default_rng(number))
            return jax.tree.map(float, self._terms(variables, {name: x[None] for name, x in sample.items()}))

        count = self._config.test.samples if self._samples else 0
        return _means(multihost.gather_in_order([(number, terms(number)) for number in multihost.share(range(count))]))
