"""Detecting in an image, a folder, a video or a split."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.boxes.listing import image_ids, list_split
from jaxtrain.data.boxes.records import Annotated
from jaxtrain.data.images import PICTURE_SUFFIXES, list_pictures, write_picture
from jaxtrain.data.video_files import VideoFile, VideoWriter
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.detect.inference import Detector
from jaxtrain.recipes.detect.pictures import SHOWN, drawn
from jaxtrain.recipes.detect.results import FILE, as_results, write_results
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_VIDEO = "detections.mp4"


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    source, output = request.input, request.output
    request.refuse_mask()
    request.destination.require_free([FILE])
    if source is None:
        images = list_split(config.data, config.data.split).images
        results = _in_images(config, variables, images, output, pictured=SHOWN, named=False)
    elif source.is_dir() or source.suffix.lower() in PICTURE_SUFFIXES:
        images = _unlabelled(source, request.destination.path)
        results = _in_images(config, variables, images, output, pictured=len(images), named=True)
    else:
        request.destination.require_free([_VIDEO])
        results = _in_video(config, variables, VideoFile(source), output)
    write_results(output, results)


def _unlabelled(source: Path, output: Path) -> list[Annotated]:
    folder, files = (source, list_pictures(source)) if source.is_dir() else (source.parent, [source])
    if not (files := [file for file in files if not file.resolve().is_relative_to(output.resolve() / "pictures")]):
        raise UsageError(f"{source} holds no images ({', '.join(PICTURE_SUFFIXES)}) outside {output / 'pictures'}.")
    ids = image_ids([file.stem for file in files])
    return [Annotated(id, file.relative_to(folder).as_posix(), file, []) for id, file in zip(ids, files, strict=True)]


def _in_images(
    config: ConfigDict, variables: Variables, images: list[Annotated], output: Path, pictured: int, named: bool
) -> Iterator[dict[str, Any]]:
    found = Detector(config)(variables, _readable(images))
    for place, ours in sorted(tqdm(found, total=len(images), unit="image", disable=None), key=lambda pair: pair[0]):
        image = images[place]
        if place < pictured:
            name = image.name if named else Path(image.name).name  # An annotation's path may lead anywhere.
            write_picture(output / "pictures" / name, drawn(config, image.read(), ours))
        yield from as_results(config.data, image.id, ours, **({"file_name": image.name} if named else {}))


def _readable(images: list[Annotated]) -> Iterator[tuple[int, np.ndarray]]:
    left = len(images)
    for place, image in enumerate(images):
        try:
            yield place, image.read()
        except UsageError as error:
            if not (left := left - 1):
                raise
            log.warning("%s It is left out.", error)


def _in_video(config: ConfigDict, variables: Variables, video: VideoFile, output: Path) -> Iterator[dict[str, Any]]:
    """A frame's id is its number from 1."""
    found = Detector(config)(variables, ((frame, frame) for frame in video))
    with VideoWriter(output / _VIDEO, video.rate) as writer:
        for number, (frame, ours) in enumerate(tqdm(found, total=video.length, unit="frame", disable=None), 1):
            writer.write(drawn(config, frame, ours))
            yield from as_results(config.data, number, ours)
