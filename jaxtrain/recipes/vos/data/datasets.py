"""Opening data sets: from listed files to videos that have been checked."""

import logging
import operator
from collections.abc import Callable
from functools import cache

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.images import File, image_size, read_frame
from jaxtrain.data.masks import VOID, MaskReader, object_ids
from jaxtrain.data.splits import WHOLE, held_out_names
from jaxtrain.errors import UsageError, some
from jaxtrain.recipes.vos.data.catalogue import (
    Catalogue,
    held_out_catalogue,
    is_static,
    shares_videos,
    training_catalogues,
)
from jaxtrain.recipes.vos.data.videos import DataSet, GeneratedVideos, Listing, Video

log = logging.getLogger(__name__)
_TRAINING_SCENES = 100_000
_DAVIS_HEIGHT = 480
_REASONS_SHOWN = 10
_FEWEST_TO_DIVIDE = 3


def training_sets(data: ConfigDict) -> list[DataSet]:
    if not data.root:
        return [DataSet("generated", GeneratedVideos(data.generated, "train", _TRAINING_SCENES))]
    sets = []
    for catalogue in training_catalogues(data):
        opened = _opened(catalogue, data, "Training data", check=not is_static(data))
        sets.append(_divided(opened, data, data.train_split) if catalogue.also_trained_on else opened)
    return sets


def held_out_set(data: ConfigDict, whole: bool = False) -> DataSet:
    """Opens `data.split`. Data without splits is taken `whole` on request, or if the weights were not trained on it."""
    if not data.root:
        videos = GeneratedVideos(data.generated, data.split, data.generated.test)
        return DataSet("generated", videos, trained_on=data.split == "train")
    catalogue = held_out_catalogue(data)
    full_resolution = catalogue.kind == "davis" and data.davis.resolution != "480p"
    opened = _opened(catalogue, data, "Test data", check=True)._replace(output_height=_DAVIS_HEIGHT * full_resolution)
    if whole or not data.trained_on:
        return opened
    if catalogue.also_trained_on:
        return _divided(opened, data, data.split)
    return opened._replace(trained_on=shares_videos(catalogue, data))


def _divided(found: DataSet, data: ConfigDict, split: str) -> DataSet:
    """Returns one split of videos that have none, by `data.val_share`. Too few of them stay whole."""
    scorable = [video.name for video in found.videos if video.scored_times]
    if split == WHOLE or len(scorable) < _FEWEST_TO_DIVIDE or not data.val_share:
        return found._replace(trained_on=True)
    held_out, training = held_out_names(scorable, data), split == data.train_split
    if training:
        log.info("By data.val_share, these videos are held out: %s.", some(sorted(held_out)))
    return found._replace(videos=[x for x in found.videos if (x.name in held_out) != training], trained_on=training)


def _opened(catalogue: Catalogue, data: ConfigDict, title: str, check: bool) -> DataSet:
    """A user's own videos are read through here, so that what is wrong with them shows before training."""
    read = ByteCache(operator.call, cache_budget(data.cached_gb, data.workers), data.cached_frames)
    check &= catalogue.kind == "folders"
    videos, reasons, objects = [], {}, 0
    for listing in tqdm(catalogue.listings, "Checking", unit="video", leave=False, disable=None if check else True):
        reader = _mask_reader(catalogue, data.masks)
        try:
            if check:
                listing, found = _surveyed(listing, reader)
                objects += found
            videos.append(_video(listing, reader, read))
        except UsageError as error:
            reasons[listing.name] = str(error)

    unusable = "".join(f"\n  {name}: {reasons[name]}" for name in list(reasons)[:_REASONS_SHOWN])
    if not videos:
        raise UsageError(f"data.root={data.root} holds no usable video.{unusable}")
    counts = (
        f"{sum(len(x.frame_names) for x in videos)} frames, {sum(len(x.labelled) for x in videos)} of them labelled"
    )
    log.info("%s: %d videos, %s%s.", title, len(videos), counts, f", {objects} objects" if check else "")
    if reasons:
        log.warning("%d videos are unusable and left out:%s", len(reasons), unusable)
    return DataSet(catalogue.kind, videos, unusable=reasons)


def _mask_reader(catalogue: Catalogue, masks: ConfigDict) -> Callable[..., np.ndarray]:
    reader = MaskReader(masks.white, masks.threshold)

    def merged(file: File, size: tuple[int, int]) -> np.ndarray:
        labels = reader(file, size)
        return np.where(labels == VOID, labels, labels > 0)

    return merged if catalogue.one_object else reader


def _surveyed(listing: Listing, reader: Callable[..., np.ndarray]) -> tuple[Listing, int]:
    """The listing with the masks where objects first appear as given, and the number of objects."""
    if not listing.masks:
        lack = (
            f"none of its masks is named after a frame, such as {listing.frames[0].stem}.png" if listing.frames else ""
        )
        raise UsageError(f"{lack or 'it has no frames'}.")
    if listing.strays:
        log.warning("These masks are named after no frame and are left out: %s.", some(map(str, listing.strays)))
    size = image_size(listing.frames[0])
    for frame in listing.frames:
        if image_size(frame) != size:
            raise UsageError(f"{frame} is not the size of the first frame.")
    seen: set[int] = set()
    given = []
    for position, mask in sorted(listing.masks.items()):
        if new := set(object_ids(reader(mask, size))) - seen:
            given.append(position)
            seen |= new
    if not seen:
        raise UsageError("its masks show no object.")
    return listing._replace(given=given), len(seen)


def _video(listing: Listing, reader: Callable[..., np.ndarray], read: Callable) -> Video:
    labelled = sorted(listing.masks)

    @cache
    def size() -> tuple[int, int]:
        """Also shows the reader the first mask before any other, whichever is asked for first."""
        found = image_size(listing.frames[0])
        read(reader, listing.masks[labelled[0]], found)
        return found

    def frame(time: int) -> np.ndarray:
        pixels = read(read_frame, listing.frames[time])
        if pixels.shape[:2] != size():
            raise UsageError(f"{listing.frames[time]} is not the size of its video's first frame.")
        return pixels

    def mask(time: int) -> np.ndarray:
        return read(reader, listing.masks[time], size())

    names = [file.stem for file in listing.frames]
    return Video(listing.name, names, labelled, frame, mask, listing.given, listing.submitted)
