"""Labels and depth for pictures, a video or a split."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.footage import open_footage
from jaxtrain.data.images import PHOTO_SIDE, PICTURE_SUFFIXES, by_stem, read_frame, shrunk, write_picture
from jaxtrain.data.masks import write_mask
from jaxtrain.data.video_files import VideoWriter
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.segdepth import pictures
from jaxtrain.recipes.segdepth.inference import Prediction, Predictor
from jaxtrain.recipes.segdepth.layouts import list_stills
from jaxtrain.trees import Variables

_VIDEO, _SHOWN_SIDE = "side_by_side.mp4", 1024
_Images = Iterator[tuple[str, np.ndarray]]


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    source, output, predictor, writer = request.input, request.output, Predictor(config, variables), None
    request.destination.refuse_inside(source)
    with ExitStack() as stack:
        if source is None:
            images: _Images = ((x.name, x.frame(0)) for x in list_stills(config.data, config.data.split))
        elif source.is_dir() or source.suffix.lower() in PICTURE_SUFFIXES:
            images = _pictures(source)
        else:
            request.destination.require_free([_VIDEO])
            video = open_footage(source)
            images = ((video.stem(time), frame) for time, frame in enumerate(video.frames))
            writer = stack.enter_context(VideoWriter(output / _VIDEO, video.rate))
        for name, image in tqdm(images, unit="image", disable=None):
            _save(output, name, prediction := predictor(image))
            shown = np.hstack([shrunk(x, _SHOWN_SIDE) for x in (image, *pictures.of_prediction(config, prediction))])
            writer.write(shown) if writer else write_picture(output / "pictures" / f"{name}.jpg", shown)


def _pictures(source: Path) -> _Images:
    if not (files := by_stem(source) if source.is_dir() else {source.stem: source}):
        raise UsageError(f"--input={source} holds no pictures.")
    return ((name, read_frame(file, side=PHOTO_SIDE)) for name, file in files.items())


def _save(output: Path, name: str, prediction: Prediction) -> None:
    if prediction.labels is not None:
        write_mask(output / "labels" / f"{name}.png", prediction.labels, pictures.PALETTE)
    if prediction.depth is not None:
        (path := output / "depth" / f"{name}.npy").parent.mkdir(parents=True, exist_ok=True)
        np.save(path, prediction.depth)
