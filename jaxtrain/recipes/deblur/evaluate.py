"""PSNR and SSIM of whole videos, frame by frame and as 8-bit pictures. The baseline returns its input."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.ahead import alongside
from jaxtrain.data.images import list_frames, read_frame
from jaxtrain.data.motion.clips import Clip
from jaxtrain.engine.means import mean_scores
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import UsageError
from jaxtrain.recipes.deblur.data import Video, held_out
from jaxtrain.recipes.deblur.metrics import measured
from jaxtrain.recipes.deblur.pictures import SHOWN, side_by_side
from jaxtrain.recipes.deblur.predict import Restorer
from jaxtrain.trees import Variables

_Frames = Iterator[tuple[np.ndarray, Clip]]  # Each output, with its input and its truth.


class Evaluator:
    def __init__(self, config: ConfigDict, restorer: Restorer):
        self._videos, self._restorer = held_out(config), restorer

    def __call__(self, variables: Variables) -> Evaluation:
        def restored(video: Video) -> _Frames:
            return alongside(lambda pairs: self._restorer(variables, (x.blurry for x in pairs)), video.frames())

        return self._rated(restored)

    def score_folder(self, folder: Path) -> Evaluation:
        def saved(video: Video) -> _Frames:
            files = {file.stem: file for file in list_frames(folder / video.name)}
            for stem, pair in zip(video.stems, video.frames(), strict=True):
                if stem not in files:
                    raise UsageError(f"{folder / video.name} has no frame {stem}.")
                if (output := read_frame(files[stem])).shape != pair.sharp.shape:
                    raise UsageError(f"{files[stem]} has the shape {output.shape}, and its truth {pair.sharp.shape}.")
                yield output, pair

        return self._rated(saved)

    def _rated(self, frames_of: Callable[[Video], _Frames]) -> Evaluation:
        own, pictures = [], dict[str, np.ndarray]()
        for position, video in multihost.share(list(enumerate(self._videos))):
            scores = []
            for output, pair in frames_of(video):
                scores.append(measured(output, pair))
            own.append((position, scores))
            if len(pictures) < SHOWN:
                pictures[f"video{position}"] = side_by_side([(pair.blurry, output, pair.sharp)])
        by_video = multihost.gather_in_order(own)
        overall = mean_scores([frame for frames in by_video for frame in frames])
        cases: list = [{"video": video.name, **mean_scores(x)} for video, x in zip(self._videos, by_video, strict=True)]
        return Evaluation(overall, overall["input_psnr"], pictures=pictures, cases=cases)
