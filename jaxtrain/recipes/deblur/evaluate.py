"""Scores whole videos by the PSNR and SSIM of their 8-bit frames. The baseline is the blurry input."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.ahead import zip_with_inputs
from jaxtrain.data.images import list_frames, read_frame
from jaxtrain.data.motion.clips import Clip
from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel import multihost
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
        def restore(pairs: Iterable[Clip]) -> Iterator[np.ndarray]:
            return self._restorer(variables, (pair.blurry for pair in pairs))

        return self._evaluate(lambda video: zip_with_inputs(restore, video.read_pairs()))

    def score_folder(self, folder: Path) -> Evaluation:
        return self._evaluate(partial(_read_saved_outputs, folder))

    def _evaluate(self, get_outputs: Callable[[HeldOutVideo], _Outputs]) -> Evaluation:
        local_scores = []
        pictures: Pictures = {}
        for position, video in multihost.local_share(list(enumerate(self._videos))):
            frame_scores = []
            for output, pair in get_outputs(video):
                frame_scores.append(score_frame(output, pair))
            local_scores.append((position, frame_scores))
            if len(pictures) < MAX_SHOWN:
                last_frame = (pair.blurry, output, pair.sharp)
                pictures[f"video{position}"] = draw_rows([last_frame])

        all_frame_scores = []
        cases: list[Case] = []
        for video, frame_scores in zip(self._videos, multihost.gather_in_order(local_scores), strict=True):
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
