"""Scores whole videos in closed loop, and the loss on held-out samples. The baseline is the shaky input."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.ahead import zip_with_inputs
from jaxtrain.data.footage import open_footage
from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel.spread import spread
from jaxtrain.engine.task import Batch, Evaluation, Pictures
from jaxtrain.errors import UsageError
from jaxtrain.recipes.stabilise.data import Samples, SampleSettings, open_split
from jaxtrain.recipes.stabilise.held_out import HeldOutVideo, ShakyFrame, list_held_out_videos
from jaxtrain.recipes.stabilise.metrics import JitterComparison, match_errors
from jaxtrain.recipes.stabilise.model import predict_offsets
from jaxtrain.recipes.stabilise.objective import LossSettings, loss_from_offsets, network_input
from jaxtrain.recipes.stabilise.pictures import MAX_SHOWN, LongExposure
from jaxtrain.recipes.stabilise.predict import StabilisedFrame, Stabiliser
from jaxtrain.trees import Variables

Scores = dict[str, float]
# Some scores are NaN: not every frame can be tracked, and not every video has matches.
_mean_of_known = partial(mean_scores, skip_unknown=True)


class Evaluator:
    """Scores a model, or a folder of stabilised videos, on the held-out split."""

    def __init__(self, config: ConfigDict, stabiliser: Stabiliser):
        split = open_split(config.data, config.data.split)
        self._videos = list_held_out_videos(config, split)
        self._samples = Samples(SampleSettings.from_config(config), split)
        self._sample_count = config.test.samples if len(self._samples) else 0
        self._metric = config.test.metric
        self._stabiliser = stabiliser
        self._loss_terms = jax.jit(partial(_loss_terms, LossSettings.from_config(config)))

    def __call__(self, variables: Variables) -> Evaluation:
        pictures: Pictures = {}

        def score_video(variables: Variables, video: HeldOutVideo) -> Scores:
            scores, exposure = self._run_closed_loop(variables, video)
            if len(pictures) < MAX_SHOWN:
                pictures[f"video{len(pictures)}"] = exposure.draw()
            return scores

        evaluation = self._evaluate(score_video, variables)
        evaluation.scores.update(self._mean_loss_terms(variables))
        evaluation.scores.setdefault(self._metric, np.nan)  # There is no loss if every video is too short for a sample.
        evaluation.pictures.update(pictures)
        return evaluation

    def score_folder(self, folder: Path) -> Evaluation:
        return self._evaluate(lambda _, video: _score_saved_video(folder, video), {})

    def _evaluate(self, score_video: Callable[[Variables, HeldOutVideo], Scores], variables: Variables) -> Evaluation:
        video_scores = spread(score_video, variables, self._videos)
        # Jitter can be the ranking metric, so it is reported even when it is unknown.
        means = {
            name: mean for name, mean in _mean_of_known(video_scores).items() if np.isfinite(mean) or "jitter" in name
        }
        cases = [{"video": video.name, **scores} for video, scores in zip(self._videos, video_scores, strict=True)]
        return Evaluation(
            means, means.get(f"input_{self._metric}"), baseline_method="returning the shaky input", cases=cases
        )

    def _run_closed_loop(self, variables: Variables, video: HeldOutVideo) -> tuple[Scores, LongExposure]:
        def stabilise(frames: Iterable[ShakyFrame]) -> Iterator[StabilisedFrame]:
            return self._stabiliser(variables, (frame.image for frame in frames))

        jitter = JitterComparison()
        exposure = LongExposure()
        frame_scores = []
        for output, frame in zip_with_inputs(stabilise, video.read_frames()):
            exposure.add(output)
            scores = jitter.add(output.shaky, output.steady)
            scores["kept"] = output.kept
            scores |= match_errors(np.asarray(output.offsets), frame.matches, output.shaky.shape[:2])
            frame_scores.append(scores)
        return _mean_of_known(frame_scores), exposure

    def _mean_loss_terms(self, variables: Variables) -> Scores:
        """Returns the loss and its terms on evenly spaced samples, whose history is the true one as in training."""

        def loss_terms(variables: Variables, index: int) -> Scores:
            entry = index * len(self._samples) // self._sample_count
            sample = self._samples.example(entry, np.random.default_rng(index))
            batch = {name: array[None] for name, array in sample.items()}
            return jax.tree.map(float, self._loss_terms(variables, batch))

        return _mean_of_known(spread(loss_terms, variables, range(self._sample_count)))


def _loss_terms(settings: LossSettings, variables: Variables, batch: Batch) -> dict[str, Array]:
    offsets = predict_offsets(settings.model, variables, network_input(batch))
    loss = loss_from_offsets(settings, variables, batch, offsets)
    return {"loss": loss.value, **loss.metrics}


def _score_saved_video(folder: Path, video: HeldOutVideo) -> Scores:
    path = folder / video.name
    if not path.is_dir():
        path = path.with_name(f"{path.name}.mp4")
    jitter = JitterComparison()
    frame_scores = []
    for shaky, steady in zip_longest(video.read_images(), open_footage(path).frames):
        if np.shape(shaky) != np.shape(steady):
            raise UsageError(f"{path} differs from the shaky video in its size or its number of frames.")
        frame_scores.append(jitter.add(shaky, steady))
    return _mean_of_known(frame_scores)
