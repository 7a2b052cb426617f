"""Opening data sets: validating the listed files, and wrapping them as videos that are decoded on demand."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.config.settings import settings_from
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.images import File, image_size, read_frame
from jaxtrain.data.masks import VOID, MaskReader, object_ids
from jaxtrain.data.splits import WHOLE, held_out_names
from jaxtrain.data.video_files import FrameOfVideo
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.recipes.vos.data.catalogue import (
    Catalogue,
    held_out_catalogue,
    is_static,
    overlaps_training_data,
    training_catalogues,
)
from jaxtrain.recipes.vos.data.layouts import LABEL_RECORDS
from jaxtrain.recipes.vos.data.videos import DataSet, GeneratedVideos, Listing, SceneSettings, Video

log = logging.getLogger(__name__)
_GENERATED_TRAINING_VIDEOS = 100_000
_DAVIS_SCORING_HEIGHT = 480
_MAX_ERRORS_SHOWN = 10
_MIN_VIDEOS_TO_SPLIT = 3

ReadMask = Callable[[File, tuple[int, int]], np.ndarray]  # It takes the frames' size, and returns the labels (H, W).


def training_sets(data: ConfigDict) -> list[DataSet]:
    """Opens the data sets to train on, or generated videos if `data.root` is empty."""
    if not data.root:
        scenes = settings_from(SceneSettings, data.generated)
        return [DataSet("generated", GeneratedVideos(scenes, "train", _GENERATED_TRAINING_VIDEOS))]
    datasets = []
    for catalogue in training_catalogues(data):
        dataset = _open_catalogue(catalogue, data, "Training data", validate=not is_static(data))
        if catalogue.also_trained_on:
            dataset = _select_split(dataset, data, data.train_split)
        datasets.append(dataset)
    return datasets


def held_out_set(data: ConfigDict, whole: bool = False) -> DataSet:
    """Opens `data.split`. Data without splits is taken `whole` on request, or if the weights were not trained on it."""
    if not data.root:
        videos = GeneratedVideos(settings_from(SceneSettings, data.generated), data.split, data.generated.test)
        return DataSet("generated", videos, trained_on=data.split == "train")
    catalogue = held_out_catalogue(data)
    dataset = _open_catalogue(catalogue, data, "Test data", validate=True)
    if catalogue.kind == "davis" and data.davis.resolution != "480p":
        dataset = dataset._replace(output_height=_DAVIS_SCORING_HEIGHT)
    if whole or not data.trained_on:
        return dataset
    if catalogue.also_trained_on:
        return _select_split(dataset, data, data.split)
    return dataset._replace(trained_on=overlaps_training_data(catalogue, data))


def _select_split(dataset: DataSet, data: ConfigDict, split: str) -> DataSet:
    """Returns the trained or the held-out part, by `data.val_share`, of data without splits. Few videos stay whole."""
    scorable = [video.name for video in dataset.videos if video.scored_times]
    if split == WHOLE or len(scorable) < _MIN_VIDEOS_TO_SPLIT or not data.val_share:
        return dataset._replace(trained_on=True)
    held_out = held_out_names(scorable, data)
    if split == data.train_split:
        log.info("By data.val_share, these videos are held out: %s.", join_first_few(sorted(held_out)))
        videos = [video for video in dataset.videos if video.name not in held_out]
        return dataset._replace(videos=videos, trained_on=True)
    videos = [video for video in dataset.videos if video.name in held_out]
    return dataset._replace(videos=videos, trained_on=False)


def _open_catalogue(catalogue: Catalogue, data: ConfigDict, title: str, validate: bool) -> DataSet:
    """Opens a catalogue's videos, and leaves out the unusable ones.

    With `validate`, a user's own videos are read through now, so that their faults show up before training. Those of
    the benchmarks are trusted.
    """
    validate = validate and catalogue.kind == "folders"
    cached_call = ByteCache(operator.call, cache_budget(data.cached_gb, data.workers), data.cached_frames)
    videos = []
    errors = {}
    object_count = 0
    for listing in tqdm(catalogue.listings, "Checking", unit="video", leave=False, disable=None if validate else True):
        read_mask = _make_mask_reader(catalogue, data.masks)
        try:
            if validate:
                _validate_files(listing)
                first_appearances = _first_appearances(listing, read_mask)
                object_count += len(first_appearances)
                listing = listing._replace(given=sorted(set(first_appearances.values())))
            videos.append(_open_video(listing, read_mask, cached_call))
        except UsageError as error:
            errors[listing.name] = str(error)

    if not videos:
        raise UsageError(f"data.root={data.root} holds no usable video.{_format_errors(errors)}")
    objects = f", {object_count} objects" if validate else ""
    log.info("%s: %s%s.", title, _format_counts(videos), objects)
    if Path(data.root, LABEL_RECORDS).expanduser().is_dir():
        log.info("Its masks are model-labelled, so a score on them measures agreement with the teacher.")
    if errors:
        log.warning("%d videos are unusable and left out:%s", len(errors), _format_errors(errors))
    return DataSet(catalogue.kind, videos, unusable=errors)


def _format_counts(videos: Sequence[Video]) -> str:
    frames = sum(len(video.frame_names) for video in videos)
    labelled = sum(len(video.labelled) for video in videos)
    return f"{len(videos)} videos, {frames} frames, {labelled} of them labelled"


def _format_errors(errors: Mapping[str, str]) -> str:
    return "".join(f"\n  {name}: {errors[name]}" for name in list(errors)[:_MAX_ERRORS_SHOWN])


def _make_mask_reader(catalogue: Catalogue, masks: ConfigDict) -> ReadMask:
    """Returns a reader for the masks of one video."""
    reader = MaskReader(masks.white, masks.threshold)

    def read_as_one_object(file: File, size: tuple[int, int]) -> np.ndarray:
        labels = reader(file, size)
        return np.where(labels == VOID, labels, labels > 0)

    return read_as_one_object if catalogue.one_object else reader


def _validate_files(listing: Listing) -> None:
    """Raises `UsageError` unless the video has frames of one size, and a mask for at least one of them."""
    if not listing.frames:
        raise UsageError("it has no frames.")
    if not listing.masks:
        raise UsageError(f"none of its masks is named after a frame, such as {listing.frames[0].stem}.png.")
    if listing.unmatched_masks:
        names = join_first_few(map(str, listing.unmatched_masks))
        log.warning("These masks are named after no frame and are left out: %s.", names)
    size = image_size(listing.frames[0])
    for frame in listing.frames:
        if not isinstance(frame, FrameOfVideo) and image_size(frame) != size:
            raise UsageError(f"{frame} is not the size of the first frame.")


def _first_appearances(listing: Listing, read_mask: ReadMask) -> dict[int, int]:
    """Reads all masks in order, and returns the first frame in which each object is labelled, by the object's id."""
    size = image_size(listing.frames[0])
    first_times: dict[int, int] = {}
    for time, mask in sorted(listing.masks.items()):
        for object_id in object_ids(read_mask(mask, size)):
            first_times.setdefault(object_id, time)
    if not first_times:
        raise UsageError("its masks show no object.")
    return first_times


def _read_pixels(frame: File) -> np.ndarray:
    return frame.pixels() if isinstance(frame, FrameOfVideo) else read_frame(frame)


def _open_video(listing: Listing, read_mask: ReadMask, cached_call: Callable[..., np.ndarray]) -> Video:
    """Returns a video that reads its files on demand. `cached_call(function, *arguments)` caches what they hold."""
    labelled = sorted(listing.masks)

    @cache
    def frame_size() -> tuple[int, int]:
        size = image_size(listing.frames[0])
        # The reader's first mask decides what 255 and the colours mean, so it must not depend on the order of access.
        cached_call(read_mask, listing.masks[labelled[0]], size)
        return size

    def frame(time: int) -> np.ndarray:
        pixels = cached_call(_read_pixels, listing.frames[time])
        if pixels.shape[:2] != frame_size():
            raise UsageError(f"{listing.frames[time]} is not the size of its video's first frame.")
        return pixels

    def mask(time: int) -> np.ndarray:
        return cached_call(read_mask, listing.masks[time], frame_size())

    frame_names = [file.stem for file in listing.frames]
    return Video(listing.name, frame_names, labelled, frame, mask, listing.given, listing.submitted)
