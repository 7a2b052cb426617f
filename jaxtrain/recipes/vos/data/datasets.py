"""Opening data sets: validating the listed files, and wrapping them as videos that are decoded on demand."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.config.settings import settings_from
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.clip import pixel_aspect_of
from jaxtrain.data.image_stacks import with_shared_range
from jaxtrain.data.images import File, image_size, read_frame, require_one_size
from jaxtrain.data.masks import VOID, MaskReader
from jaxtrain.data.numbering import describe_unmatched, last_number, refuse_shift
from jaxtrain.data.splits import WHOLE, held_out_names
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.recipes.vos.data.catalogue import (
    held_out_catalogue,
    overlaps_training_data,
    training_catalogues,
)
from jaxtrain.recipes.vos.data.layouts.folders import LABEL_RECORDS
from jaxtrain.recipes.vos.data.own_videos import own_held_out_set, own_training_set
from jaxtrain.recipes.vos.data.videos import Catalogue, DataSet, GeneratedVideos, Listing, SceneSettings, Video
from jaxtrain.recipes.vos.identities import first_appearances

log = logging.getLogger(__name__)
_GENERATED_TRAINING_VIDEOS = 100_000
_DAVIS_SCORING_HEIGHT = 480
_MAX_ERRORS_SHOWN = 10
_MIN_VIDEOS_TO_SPLIT = 3

ReadMask = Callable[[File, tuple[int, int]], np.ndarray]  # It takes the frames' size, and returns the labels (H, W).


def training_sets(data: ConfigDict) -> list[DataSet]:
    """Opens the data sets to train on, or generated videos if `data.root` is empty."""
    if data.videos:
        return [own_training_set(data)]
    if not data.root:
        scenes = settings_from(SceneSettings, data.generated)
        return [DataSet("generated", GeneratedVideos(scenes, "train", _GENERATED_TRAINING_VIDEOS))]
    datasets = []
    for catalogue in training_catalogues(data):
        dataset = _open_catalogue(catalogue, data, "Training data")
        if catalogue.also_trained_on:
            dataset = _select_split(dataset, data, data.train_split)
        datasets.append(dataset)
    return datasets


def held_out_set(data: ConfigDict, whole: bool = False) -> DataSet:
    """Opens `data.split`. Data without splits is taken `whole` on request, or if the weights were not trained on it."""
    if data.videos:
        return own_held_out_set(data)
    if not data.root:
        videos = GeneratedVideos(settings_from(SceneSettings, data.generated), data.split, data.generated.test)
        return DataSet("generated", videos, trained_on=data.split == "train")
    catalogue = held_out_catalogue(data)
    dataset = _open_catalogue(catalogue, data, "Test data")
    if catalogue.kind == "davis" and data.davis.resolution != "480p":
        dataset = dataset._replace(output_height=_DAVIS_SCORING_HEIGHT)
    if whole or not data.trained_on:
        return dataset
    if catalogue.also_trained_on:
        return _select_split(dataset, data, data.split)
    return dataset._replace(trained_on=overlaps_training_data(catalogue, data))


def _select_split(dataset: DataSet, data: ConfigDict, split: str) -> DataSet:
    """Returns the trained or the held-out part, by `data.val_share`, of data without splits. Few videos stay whole."""
    scorable = list(dict.fromkeys(video.recording for video in dataset.videos if video.scored_times))
    if split == WHOLE or len(scorable) < _MIN_VIDEOS_TO_SPLIT or not data.val_share:
        return dataset._replace(trained_on=True)
    held_out = held_out_names(scorable, data)
    if split == data.train_split:
        log.info("By data.val_share, these videos are held out: %s.", join_first_few(sorted(held_out)))
        videos = [video for video in dataset.videos if video.recording not in held_out]
        return dataset._replace(videos=videos, trained_on=True)
    videos = [video for video in dataset.videos if video.recording in held_out]
    return dataset._replace(videos=videos, trained_on=False)


def _open_catalogue(catalogue: Catalogue, data: ConfigDict, title: str) -> DataSet:
    """Opens a catalogue's videos, and leaves out the unusable ones.

    A video whose layout does not say which masks are given is read through now, to find those, and so that the faults
    of a user's own data show up before training. The others are trusted.
    """
    validate = not all(listing.given for listing in catalogue.listings)
    cached_call = ByteCache(operator.call, cache_budget(data.cached_gb), data.cached_frames)
    videos = []
    errors = {}
    object_count = 0
    for listing in tqdm(catalogue.listings, "Checking", unit="video", leave=False, disable=None if validate else True):
        read_mask = _make_mask_reader(catalogue, listing, data.masks)
        try:
            _report_unmatched_masks(listing)
            if not listing.given:
                first_times = _validate(listing, read_mask)
                object_count += len(first_times)
                listing = listing._replace(given=sorted(set(first_times.values())))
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


def _make_mask_reader(catalogue: Catalogue, listing: Listing, masks: ConfigDict) -> ReadMask:
    """Returns a reader for the masks of one video."""
    reader = MaskReader(masks.white, masks.threshold, pixel_aspect=pixel_aspect_of(listing.frames))

    def read_as_one_object(file: File, size: tuple[int, int]) -> np.ndarray:
        labels = reader(file, size)
        return np.where(labels == VOID, labels, labels > 0)

    return read_as_one_object if catalogue.one_object else reader


def _report_unmatched_masks(listing: Listing) -> None:
    if not (listing.unmatched_masks and listing.masks):
        return
    masks = [*listing.masks.values(), *listing.unmatched_masks]
    mask_numbers, frame_numbers = ([last_number(file.stem) for file in files] for files in (masks, listing.frames))
    refuse_shift(Path(str(masks[0])).parent, mask_numbers, frame_numbers)
    log.warning("%s They are left out.", describe_unmatched("masks", listing.unmatched_masks))


def _validate(listing: Listing, read_mask: ReadMask) -> dict[int, int]:
    """Reads the frames' headers and all masks, and returns the time at which each object is first labelled, by id."""
    if not listing.frames:
        raise UsageError("it has no frames.")
    if not listing.masks:
        raise UsageError(f"none of its masks is named after a frame, such as {listing.frames[0].stem}.png.")
    require_one_size(listing.frames)
    size = image_size(listing.frames[0])
    first_times = first_appearances((time, file, read_mask(file, size)) for time, file in sorted(listing.masks.items()))
    if not first_times:
        raise UsageError("its masks show no object.")
    return first_times


def _open_video(listing: Listing, read_mask: ReadMask, cached_call: Callable[..., np.ndarray]) -> Video:
    """Returns a video that reads its files on demand. `cached_call(function, *arguments)` caches what they hold."""
    labelled = sorted(listing.masks)
    frames = cache(partial(with_shared_range, listing.frames))

    @cache
    def frame_size() -> tuple[int, int]:
        size = image_size(listing.frames[0])
        # The reader's first mask decides what 255 and the colours mean, so it must not depend on the order of access.
        cached_call(read_mask, listing.masks[labelled[0]], size)
        return size

    def frame(time: int) -> np.ndarray:
        pixels = cached_call(read_frame, frames()[time])
        if pixels.shape[:2] != frame_size():
            raise UsageError(f"{listing.frames[time]} is not the size of its video's first frame.")
        return pixels

    def mask(time: int) -> np.ndarray:
        return cached_call(read_mask, listing.masks[time], frame_size())

    frame_names = [file.stem for file in listing.frames]
    return Video(listing.name, frame_names, labelled, frame, mask, listing.given, listing.submitted)
