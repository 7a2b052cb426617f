"""Tracking in a video or a folder of frames, or writing a split's results as its benchmark takes them."""

import logging
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.boxes import results as coco_results
from jaxtrain.data.images import PICTURE_SUFFIXES, read_frame, write_picture
from jaxtrain.data.video_files import DEFAULT_RATE, VideoFile, VideoWriter
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track import pictures
from jaxtrain.recipes.track.evaluate import held_out, run_on
from jaxtrain.recipes.track.inference import Follower
from jaxtrain.recipes.track.layouts import coco, mot, nuscenes
from jaxtrain.recipes.track.layouts.listing import result_format
from jaxtrain.recipes.track.layouts.records import Frame, numbered_images
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_VIDEO, _ROWS = "tracks.mp4", "tracks.txt"


def predict(config: ConfigDict, follower: Follower, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    if request.input:
        request.destination.require_free([_VIDEO, _ROWS, coco.FILE])
        _in_footage(config, follower, variables, request.input, request.output)
    else:
        _in_split(config, follower, variables, request.output)


def _in_split(config: ConfigDict, follower: Follower, variables: Variables, output: Path) -> None:
    dataset = held_out(config)
    results = run_on(config, follower, variables, dataset, range(len(dataset.videos)))
    result_format(dataset).write_results(config, output, dataset, results)
    if dataset.layout == "nuscenes" and "location" in results[0][0]:
        nuscenes.write_submission(config, output, dataset, results)
    for name, picture in pictures.sheets(config, dataset, results).items():
        write_picture(output / "pictures" / f"{name}.jpg", picture)


def _in_footage(config: ConfigDict, follower: Follower, variables: Variables, source: Path, output: Path) -> None:
    if config.test.public:
        raise UsageError("test.public=True needs a data set's detections. Pass --config.data.root, and no --input.")
    if "ddd" in config.model.heads and not config.data.focal_length:
        raise UsageError("The ddd heads need the camera's calibration. Set data.focal_length, in pixels.")
    if config.model.radar.enabled:
        log.warning("%s has no radar points, so the model sees through the camera alone.", source)
    (images, length, rate), numbers, tracked = _footage(source), [], []
    frames = ((Frame(number, source, Objects.labelled()), image) for number, image in images)
    with VideoWriter(output / _VIDEO, rate) as writer:
        for frame, image, objects in tqdm(follower(variables, frames), total=length, unit="frame", disable=None):
            writer.write(pictures.of_frame(config, frame, image, objects))
            numbers.append(frame.number)
            tracked.append(objects)
    mot.write_tracks(output / _ROWS, numbers, tracked)
    pairs = zip(numbers, tracked, strict=True)
    coco_results.write(output / coco.FILE, (entry for pair in pairs for entry in coco.as_results(config.data, *pair)))


def _footage(source: Path) -> tuple[Iterator[tuple[int, np.ndarray]], int | None, Fraction]:
    """The frames with their numbers, how many there are if that is known, and their rate."""
    if source.is_dir():
        files = numbered_images(source / "img1" if (source / "img1").is_dir() else source)
    elif source.suffix.lower() in PICTURE_SUFFIXES:
        files = {1: source}
    else:
        video = VideoFile(source)
        return enumerate(video, 1), video.length, video.rate
    return ((number, read_frame(file)) for number, file in files.items()), len(files), DEFAULT_RATE
