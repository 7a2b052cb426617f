"""The training data: a first stream of images and, for the mean teacher, a second."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.masks import VOID
from jaxtrain.errors import UsageError, join_first_few, require_choice
from jaxtrain.recipes.segdepth.disparity import DisparityCache
from jaxtrain.recipes.segdepth.layouts import ImageRecord, class_names, list_records
from jaxtrain.recipes.segdepth.mixing import DEPTH_MASKS
from jaxtrain.recipes.segdepth.samples import SampleContents, SampleSettings, make_sample

log = logging.getLogger(__name__)
STREAMS = ("unlabelled", "labelled", "all", "video")


class Stream(NamedTuple):
    records: list[ImageRecord]
    contents: SampleContents


class TrainingStreams:
    """The training source. An example holds a sample under `first` and, with a mean teacher, another under `second`.

    An epoch passes over the first stream, which is the labelled images or, if only depth is learned, all of them. The
    second stream is drawn from at random, with replacement.
    """

    def __init__(self, config: ConfigDict):
        self._settings = SampleSettings.from_config(config)
        cache = DisparityCache(config) if needs_stored_disparity(config) else None
        records = list_records(config.data, "train")
        if config.loss.weights.segmentation:
            records = _keep_chosen_labels(config, records)
            check_labels(config.data, records)
        else:
            records = [record.without_labels() for record in records]
        self.first = _first_stream(config, records, cache)
        self.second = _second_stream(config, records, cache) if config.loss.weights.consistency else None

    def __len__(self) -> int:
        return len(self.first.records)

    def name(self, entry: int) -> str:
        return self.first.records[entry].name

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        first_record = self.first.records[entry]
        if self.second is None:
            return {"first": make_sample(self._settings, first_record, self.first.contents, rng)}
        second_record = self.second.records[rng.integers(len(self.second.records))]
        return {
            "first": make_sample(self._settings, first_record, self.first.contents, rng),
            "second": make_sample(self._settings, second_record, self.second.contents, rng),
        }


def needs_stored_disparity(config: ConfigDict) -> bool:
    return _mixes_by_stored_disparity(config) or bool(config.loss.weights.pseudo_depth)


def check_labels(data: ConfigDict, records: Sequence[ImageRecord]) -> None:
    """Checks the class names and reads every mask, so that a mistake shows before training."""
    names_in_data = class_names(data, required=False)
    if names_in_data and names_in_data != list(data.classes):
        raise UsageError(
            f"data.root={data.root!r} has the classes {join_first_few(names_in_data, 30)}, "
            f"not {join_first_few(data.classes, 30)}."
        )
    values_seen = set[int]()
    for record in tqdm(labelled_records(records), "Checking labels", delay=5, disable=None):
        labels = record.read_labels()
        height, width = record.read_frame(0).shape[:2]
        if not same_aspect_ratio(labels.shape, (height, width)):
            raise UsageError(
                f"The mask of {record.name} has {labels.shape[1]}x{labels.shape[0]} pixels, "
                f"and its image {width}x{height}."
            )
        values_seen.update(np.flatnonzero(np.bincount(labels.ravel())).tolist())
    if values_seen == {0, VOID}:
        raise UsageError(
            f"The masks in {data.root} hold only 0 and {VOID}, which is ignored. Number the classes from 0."
        )


def labelled_records(records: Sequence[ImageRecord]) -> list[ImageRecord]:
    return [record for record in records if record.read_labels]


def same_aspect_ratio(first: Sequence[int], second: Sequence[int]) -> bool:
    """Returns whether two sizes (height, width) could be of one picture, since a mask may be a scaled copy."""
    return abs(first[0] / first[1] * second[1] / second[0] - 1) < 0.01


def _mixes_by_stored_disparity(config: ConfigDict) -> bool:
    return config.mix.mask in DEPTH_MASKS and not config.mix.online_depth


def _keep_chosen_labels(config: ConfigDict, records: list[ImageRecord]) -> list[ImageRecord]:
    """Returns the records, without the labels of those that `data.labelled` or `data.labelled_list` leaves out."""
    names = [record.name for record in labelled_records(records)]
    if config.data.labelled_list:
        chosen_names = _listed_names(config.data.labelled_list, names)
    else:
        seed = config.seed if config.data.labelled_seed < 0 else config.data.labelled_seed
        chosen_names = _random_names(config.data.labelled, names, seed)
    log.info("Using the labels of %d of %d labelled images.", len(chosen_names), len(names))
    return [record if record.name in chosen_names else record.without_labels() for record in records]


def _listed_names(keys: Sequence[int | str], names: list[str]) -> set[str]:
    """Returns the names that the keys refer to, by name or else by position."""
    names_by_key = {str(index): name for index, name in enumerate(names)} | {name: name for name in names}
    for key in keys:
        require_choice("image in data.labelled_list", str(key), names_by_key)
    return {names_by_key[str(key)] for key in keys}


def _random_names(count: int, names: list[str], seed: int) -> set[str]:
    """Returns `count` of the names, or all of them if it is 0."""
    if count > len(names):
        raise UsageError(f"data.labelled={count}, but only {len(names)} training images have labels.")
    order = np.random.default_rng(seed).permutation(len(names))
    return {names[index] for index in order[: count or len(names)]}


def _first_stream(config: ConfigDict, records: list[ImageRecord], cache: DisparityCache | None) -> Stream:
    weights = config.loss.weights
    labelled = labelled_records(records)
    # If the labels are on photographs and the video is unlabelled, only the second stream can train depth.
    depth_left_to_second = config.mix.online_depth and not any(record.has_neighbours for record in labelled)
    with_neighbours = bool(weights.mono) and not depth_left_to_second
    if not weights.pseudo_depth:
        cache = None
    if weights.segmentation:
        return _make_stream(config, labelled, "labelled images", cache, labels=True, neighbours=with_neighbours)
    return _make_stream(config, records, "images", cache, labels=False, neighbours=with_neighbours)


def _second_stream(config: ConfigDict, records: list[ImageRecord], cache: DisparityCache | None) -> Stream:
    mix = config.mix
    if mix.stream == "labelled":
        records = labelled_records(records)
    elif mix.stream == "unlabelled":
        records = [record for record in records if not record.read_labels]
    elif mix.stream == "video":
        records = [record for record in list_records(config.data, "train", every_frame=True) if record.has_neighbours]
    if not _mixes_by_stored_disparity(config):
        cache = None
    description = f"images for mix.stream={mix.stream}"
    return _make_stream(config, records, description, cache, labels=mix.true_labels, neighbours=mix.online_depth)


def _make_stream(
    config: ConfigDict,
    records: list[ImageRecord],
    description: str,
    cache: DisparityCache | None,
    *,
    labels: bool,
    neighbours: bool,
) -> Stream:
    """Returns a stream of those records that have what its samples need. Messages call them by `description`."""
    if not records:
        raise UsageError(
            f"data.root={config.data.root!r} with data.labelled={config.data.labelled} leaves no {description}. "
            "data.labelled=N hides all other labels, and mix.stream=all mixes the labelled images too."
        )
    if neighbours:
        skipped_names = [record.name for record in records if not record.has_neighbours]
        records = [record for record in records if record.has_neighbours]
        if not records:
            raise UsageError(
                f"Depth is learned from neighbouring frames, and the {description} in {config.data.root} have none. "
                "Give video, or choose a method without loss.weights.mono."
            )
        if skipped_names:
            log.warning(
                "These %s have no neighbouring frames, and are skipped: %s.", description, join_first_few(skipped_names)
            )
    if cache and config.disparity.ahead:
        cache.precompute(records, config.data.size)
    return Stream(records, SampleContents(labels, neighbours, cache))
