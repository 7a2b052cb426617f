"""Writes predicted labels and depth for pictures, a video, or a split of the data."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.clip import is_video_file
from jaxtrain.data.footage import open_footage
from jaxtrain.data.images import PHOTO_SIDE, files_by_stem, read_frame, shrink_to_fit, write_picture
from jaxtrain.data.masks import write_mask
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.segdepth.inference import Prediction, Predictor
from jaxtrain.recipes.segdepth.layouts import list_records
from jaxtrain.recipes.segdepth.pictures import PALETTE, draw_prediction
from jaxtrain.trees import Variables

_COMPARISON_FILE = "side_by_side.mp4"
_MAX_COMPARISON_SIDE = 1024
_NamedImages = Iterator[tuple[str, np.ndarray]]


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Writes each image's labels and depth, and shows them beside it in a picture or, for a video, in a video."""
    request.refuse_mask()
    source = request.input
    request.destination.refuse_inside(source or config.data.root)
    predictor = Predictor(config, variables)
    class_count = len(config.data.classes)

    def save_and_draw(name: str, image: np.ndarray) -> np.ndarray:
        prediction = predictor(image)
        _save_prediction(request.output, name, prediction)
        cells = [image, *draw_prediction(prediction, class_count)]
        return np.hstack([shrink_to_fit(cell, _MAX_COMPARISON_SIDE) for cell in cells])

    if source and is_video_file(source):
        request.destination.require_free([_COMPARISON_FILE])
        video = open_footage(source)
        with VideoWriter(request.output / _COMPARISON_FILE, video.playback) as writer:
            for time, frame in tqdm(enumerate(video.frames), unit="image", disable=None):
                writer.write(save_and_draw(video.stem(time), frame))
    else:
        images = _read_pictures(source) if source else _read_split(config.data)
        for name, image in tqdm(images, unit="image", disable=None):
            write_picture(request.output / "pictures" / f"{name}.jpg", save_and_draw(name, image))


def _read_split(data: ConfigDict) -> _NamedImages:
    return ((record.name, record.read_frame(0)) for record in list_records(data, data.split))


def _read_pictures(source: Path) -> _NamedImages:
    files = files_by_stem(source) if source.is_dir() else {source.stem: source}
    if not files:
        raise UsageError(f"--input={source} holds no pictures.")
    return ((name, read_frame(file, side=PHOTO_SIDE)) for name, file in files.items())


def _save_prediction(output: Path, name: str, prediction: Prediction) -> None:
    if prediction.labels is not None:
        write_mask(output / "labels" / f"{name}.png", prediction.labels, PALETTE)
    if prediction.depth is not None:
        path = output / "depth" / f"{name}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, prediction.depth)
