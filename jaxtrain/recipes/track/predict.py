"""`--mode=predict`: tracking in a video or a folder of frames, or writing a split's results for its benchmark."""

import logging
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.boxes import results as coco_results
from jaxtrain.data.boxes.listing import image_ids
from jaxtrain.data.clip import open_clip
from jaxtrain.data.images import write_picture
from jaxtrain.data.playback import Playback
from jaxtrain.data.video_writer import VideoWriter
from jaxtrain.engine.task import Request
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.evaluate import open_held_out_split, predict_videos
from jaxtrain.recipes.track.inference import Predictor
from jaxtrain.recipes.track.layouts import coco, mot, nuscenes
from jaxtrain.recipes.track.layouts.listing import result_layout
from jaxtrain.recipes.track.layouts.records import Frame
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.recipes.track.pictures import draw_contact_sheets, draw_frame
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
_VIDEO_FILE = "tracks.mp4"
_TRACKS_FILE = "tracks.txt"


class _InputVideo(NamedTuple):
    images: Iterator[tuple[int, np.ndarray]]  # Each frame's number and its RGB image.
    length: int
    playback: Playback


def predict(config: ConfigDict, predictor: Predictor, variables: Variables, request: Request) -> None:
    """Writes the tracks of `--input` or, without it, the results for `data.split`."""
    request.refuse_mask()
    if request.input:
        request.destination.require_free([_VIDEO_FILE, _TRACKS_FILE, coco.RESULTS_FILE])
        _predict_input(config, predictor, variables, request.input, request.output)
    else:
        _predict_split(config, predictor, variables, request.output)


def _predict_split(config: ConfigDict, predictor: Predictor, variables: Variables, output: Path) -> None:
    dataset = open_held_out_split(config)
    results = predict_videos(config, predictor, variables, dataset, range(len(dataset.videos)))
    result_layout(dataset).write_results(config, output, dataset, results)
    if dataset.layout == "nuscenes" and "location" in results[0][0]:
        nuscenes.write_submission(config, output, dataset, results)
    for name, picture in draw_contact_sheets(config, dataset, results).items():
        write_picture(output / "pictures" / f"{name}.jpg", picture)


def _predict_input(config: ConfigDict, predictor: Predictor, variables: Variables, source: Path, output: Path) -> None:
    if config.test.public:
        raise UsageError("test.public=True needs a data set's detections. Pass --config.data.root, and no --input.")
    if "ddd" in config.model.heads and not config.data.focal_length:
        raise UsageError("The ddd heads need the camera's calibration. Set data.focal_length, in pixels.")
    if config.model.radar.enabled:
        log.warning("%s has no radar points, so the model uses the camera alone.", source)

    video = _open_input(source)
    frames = ((Frame(number, source, Objects.from_labels()), image) for number, image in video.images)
    frame_numbers, tracks = [], []
    with VideoWriter(output / _VIDEO_FILE, video.playback) as writer:
        for frame, image, objects in tqdm(predictor(variables, frames), total=video.length, unit="frame", disable=None):
            writer.write(draw_frame(config, frame, image, objects))
            frame_numbers.append(frame.number)
            tracks.append(objects)
    mot.write_tracks(output / _TRACKS_FILE, frame_numbers, tracks)
    entries = (
        entry
        for number, objects in zip(frame_numbers, tracks, strict=True)
        for entry in coco.to_results(config.data, number, objects)
    )
    coco_results.write(output / coco.RESULTS_FILE, entries)


def _open_input(source: Path) -> _InputVideo:
    """Opens a folder of frames, a MOT sequence, a single image or a video file."""
    is_sequence = (source / "img1").is_dir()
    clip = open_clip(source / "img1" if is_sequence else source)
    numbers = image_ids([file.stem for file in clip.files]) if source.is_dir() else count(1)
    playback = mot.read_playback(source) if is_sequence else clip.playback
    return _InputVideo(zip(numbers, clip.frames(), strict=False), clip.length, playback)
