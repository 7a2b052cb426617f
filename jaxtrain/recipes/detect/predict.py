"""`--mode=predict`: detecting objects in an image, a folder, a video or a split."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.boxes.listing import image_ids, list_split
from jaxtrain.data.boxes.records import AnnotatedImage
from jaxtrain.data.clip import Clip, is_video_file, open_clip
from jaxtrain.data.images import PICTURE_SUFFIXES, list_pictures, write_picture
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.detect.inference import Detections, Detector
from jaxtrain.recipes.detect.pictures import MAX_PICTURES, draw_detections
from jaxtrain.recipes.detect.results import RESULTS_FILE, to_coco_results, write_results
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_VIDEO_FILE = "detections.mp4"


def predict(config: ConfigDict, variables: Variables, request: Request) -> None:
    """Writes the detections in COCO's results format, and pictures or a video of them."""
    request.refuse_mask()
    request.destination.require_free([RESULTS_FILE])
    source = request.input
    if source is None:
        results = _predict_split(config, variables, request.output)
    elif not is_video_file(source):
        records = _list_input_images(source, request.destination.path)
        results = _predict_images(config, variables, records, request.output)
    else:
        request.destination.require_free([_VIDEO_FILE])
        results = _predict_video(config, variables, open_clip(source), request.output)
    write_results(request.output, results)


def _predict_split(config: ConfigDict, variables: Variables, output: Path) -> Iterator[dict[str, Any]]:
    """Yields the results for `data.split`, and draws its first few images."""
    records = list_split(config.data, config.data.split).images
    for index, detections in _detect_in_order(config, variables, records):
        record = records[index]
        if index < MAX_PICTURES:
            file_name = Path(record.name).name  # A path from an annotation file could lead out of the output folder.
            write_picture(output / "pictures" / file_name, draw_detections(config, record.read(), detections))
        yield from to_coco_results(config.data, record.id, detections)


def _predict_images(
    config: ConfigDict, variables: Variables, records: list[AnnotatedImage], output: Path
) -> Iterator[dict[str, Any]]:
    """Yields the results for the user's images, each with its `file_name`, and draws all of them."""
    for index, detections in _detect_in_order(config, variables, records):
        record = records[index]
        write_picture(output / "pictures" / record.name, draw_detections(config, record.read(), detections))
        for result in to_coco_results(config.data, record.id, detections):
            yield result | {"file_name": record.name}


def _predict_video(config: ConfigDict, variables: Variables, video: Clip, output: Path) -> Iterator[dict[str, Any]]:
    """Yields the results for each frame, whose `image_id` counts from 1, and writes the annotated video."""
    # Each frame is its own key, so that it comes back for drawing.
    detected_frames = Detector(config)(variables, ((frame, frame) for frame in video.frames()))
    with VideoWriter(output / _VIDEO_FILE, video.playback) as writer:
        progress = tqdm(detected_frames, total=video.length, unit="frame", disable=None)
        for number, (frame, detections) in enumerate(progress, 1):
            writer.write(draw_detections(config, frame, detections))
            yield from to_coco_results(config.data, number, detections)


def _list_input_images(source: Path, destination: Path) -> list[AnnotatedImage]:
    """Lists an image or a folder of them, except for the pictures of an earlier prediction into `destination`."""
    folder = source if source.is_dir() else source.parent
    files = list_pictures(source) if source.is_dir() else [source]
    files = [file for file in files if not file.resolve().is_relative_to(destination.resolve() / "pictures")]
    if not files:
        suffixes = ", ".join(PICTURE_SUFFIXES)
        raise UsageError(f"{source} holds no images ({suffixes}) outside {destination / 'pictures'}.")
    ids = image_ids([file.stem for file in files])
    return [
        AnnotatedImage(image_id, file.relative_to(folder).as_posix(), file, boxes=[])
        for image_id, file in zip(ids, files, strict=True)
    ]


def _detect_in_order(
    config: ConfigDict, variables: Variables, records: list[AnnotatedImage]
) -> list[tuple[int, Detections]]:
    """Returns the index and the detections of each readable image."""
    detected = Detector(config)(variables, _read_images(records))
    return sorted(tqdm(detected, total=len(records), unit="image", disable=None), key=lambda pair: pair[0])


def _read_images(records: list[AnnotatedImage]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each image with its index. Unreadable ones are skipped with a warning, unless none can be read."""
    failure_count = 0
    for index, record in enumerate(records):
        try:
            yield index, record.read()
        except UsageError as error:
            failure_count += 1
            if failure_count == len(records):
                raise
            log.warning("%s It is left out.", error)
