"""Scores whole videos by the PSNR and SSIM of their 8-bit frames. The baseline is the blurry input."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.ahead import zip_with_inputs
from jaxtrain.data.images import list_frames, read_frame
from jaxtrain.data.motion.clips import Clip
from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel.spread import spread
from jaxtrain.engine.task import Case, Evaluation, Pictures
from jaxtrain.errors import UsageError
from jaxtrain.recipes.deblur.data import HeldOutVideo, list_held_out_videos
from jaxtrain.recipes.deblur.metrics import score_frame
from jaxtrain.recipes.deblur.pictures import MAX_SHOWN, draw_rows
from jaxtrain.recipes.deblur.predict import Restorer
from jaxtrain.trees import Variables

_Outputs = Iterator[tuple[np.ndarray, Clip]]  # Each restored frame, with its blurry input and its sharp target.


class Evaluator:
    """Scores a model, or a folder of restored frames, on the held-out videos."""

    def __init__(self, config: ConfigDict, restorer: Restorer):
        self._videos = list_held_out_videos(config)
        self._restorer = restorer

    def __call__(self, variables: Variables) -> Evaluation:
        def restore(variables: Variables, video: HeldOutVideo) -> _Outputs:
            return zip_with_inputs(
                lambda pairs: self._restorer(variables, (pair.blurry for pair in pairs)), video.read_pairs()
            )

        return self._evaluate(restore, variables)

    def score_folder(self, folder: Path) -> Evaluation:
        return self._evaluate(lambda _, video: _read_saved_outputs(folder, video), {})

    def _evaluate(self, get_outputs: Callable[[Variables, HeldOutVideo], _Outputs], variables: Variables) -> Evaluation:
        pictures: Pictures = {}

        def score_video(variables: Variables, position: int) -> list[dict[str, float]]:
            frame_scores = []
            for output, pair in get_outputs(variables, self._videos[position]):
                frame_scores.append(score_frame(output, pair))
            if len(pictures) < MAX_SHOWN:
                last_frame = (pair.blurry, output, pair.sharp)
                pictures[f"video{position}"] = draw_rows([last_frame])
            return frame_scores

        scores_by_video = spread(score_video, variables, range(len(self._videos)))
        all_frame_scores = []
        cases: list[Case] = []
        for video, frame_scores in zip(self._videos, scores_by_video, strict=True):
            all_frame_scores.extend(frame_scores)
            cases.append({"video": video.name, **mean_scores(frame_scores)})
        means = mean_scores(all_frame_scores)
        return Evaluation(
            means, means["input_psnr"], baseline_method="returning the blurry input", pictures=pictures, cases=cases
        )


def _read_saved_outputs(folder: Path, video: HeldOutVideo) -> _Outputs:
    files = {file.stem: file for file in list_frames(folder / video.name)}
    for stem, pair in zip(video.stems, video.read_pairs(), strict=True):
        if stem not in files:
            raise UsageError(f"{folder / video.name} has no frame {stem}.")
        output = read_frame(files[stem])
        if output.shape != pair.sharp.shape:
            raise UsageError(f"{files[stem]} has the shape {output.shape}, but its target has {pair.sharp.shape}.")
        yield output, pair
