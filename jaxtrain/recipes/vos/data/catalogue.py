"""Resolving `data.root` to the files of the data sets that a run uses, in folders or packed by `--mode=pack`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.data.images import File
from jaxtrain.data.packed import read_packed, write_packed
from jaxtrain.data.tfds import is_tfds
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.vos.data.layouts.detection import SET_FOLDERS, list_catalogue
from jaxtrain.recipes.vos.data.videos import Catalogue, Listing

_HELD_OUT = "held_out"  # A packed data set stores the evaluation split under this name.


def is_static(data: ConfigDict) -> bool:
    """Returns whether this is the pre-training stage, which makes its clips from static images."""
    return "static" in data.sets


def _data_root(data: ConfigDict) -> Path:
    root = Path(data.root).expanduser()
    if not root.is_dir():
        raise UsageError(f"data.root={data.root} is not a folder.")
    return root


def _find_sets(root: Path) -> dict[str, Path]:
    """Returns the folders of the data sets by name, if `root` is a collection in the layout of the original code."""
    return {name: root / folder for name, folder in SET_FOLDERS.items() if (root / folder).is_dir()}


def _require_set(root: Path, name: str) -> Path:
    sets = _find_sets(root)
    if name not in sets:
        raise UsageError(f"The {name} data set is needed, but {root} has no {SET_FOLDERS[name]}/ folder.")
    return sets[name]


def training_catalogues(data: ConfigDict) -> list[Catalogue]:
    """Returns the training split of each of `data.sets` or, if that is empty, of each video data set in `data.root`."""
    root = _data_root(data)
    if is_tfds(root):
        return _read_packed_catalogues(root, data, training=True)
    available = _find_sets(root)
    names = data.sets or [name for name in available if name != "static"] or ["davis"]
    needs_collection = available or len(names) > 1
    folders = [_require_set(root, name) for name in names] if needs_collection else [root]
    catalogues = [list_catalogue(folder, data, data.train_split, training=True) for folder in folders]
    if is_static(data):
        return [_as_single_images(catalogue) for catalogue in catalogues]
    if data.sets and catalogues[0].kind in SET_FOLDERS.keys() - data.sets:
        raise UsageError(f"This stage trains on {data.sets[0]}, but {root} is laid out as {catalogues[0].kind}.")
    return catalogues


def _as_single_images(catalogue: Catalogue) -> Catalogue:
    """Returns the catalogue with each labelled frame as a video of length 1."""
    images = [
        Listing(f"{video.name}/{mask.stem}", [video.frames[time]], {0: mask}, given=[0])
        for video in catalogue.listings
        for time, mask in video.masks.items()
    ]
    return catalogue._replace(listings=images)


def held_out_catalogue(data: ConfigDict) -> Catalogue:
    """Returns `data.split` of `data.test_set` or, if that is empty, of the first video data set in `data.root`."""
    root = _data_root(data)
    if is_tfds(root):
        return _read_packed_catalogues(root, data, training=False)[0]
    if available := _find_sets(root):
        video_sets = [name for name in available if name != "static"]
        if not (video_sets or data.test_set):
            raise NothingToScore(f"{root} holds only static images.")
        root = _require_set(root, data.test_set or video_sets[0])
    catalogue = list_catalogue(root, data, data.split, training=False)
    if catalogue.also_trained_on and is_static(data):
        raise NothingToScore(f"This stage takes {root} as static images. For videos, pass --config.data.sets=.")
    return catalogue


def overlaps_training_data(catalogue: Catalogue, data: ConfigDict) -> bool:
    """Returns whether this config trains on any of the catalogue's videos, as DAVIS's `trainval` does on `val`."""
    if data.split == data.train_split:
        return True
    if catalogue.kind not in ("davis", "vost"):
        return False
    try:
        trained_sets = training_catalogues(data)
    except UsageError:  # Data that is only evaluated needs no training split.
        return False
    trained_names = {
        video.name for trained in trained_sets if trained.kind == catalogue.kind for video in trained.listings
    }
    return any(video.name in trained_names for video in catalogue.listings)


def _listing_settings(data: ConfigDict, training: bool) -> dict[str, Any]:
    """Returns the settings that decide which files are listed. A packed data set is valid only for these values."""
    keys = ("sets", "train_split") if training else ("test_set", "split", "youtube.all_frames")
    return {key: data[key] for key in (*keys, "davis.year", "davis.resolution", "youtube.year")}


def pack(data: ConfigDict, folder: Path) -> None:
    """Packs the files that this config trains and evaluates on. Each video is one group: its frames, then its masks."""
    if data.videos:
        raise UsageError(f"--mode=pack takes the files in data.root, and cannot pack data.videos={data.videos}.")
    catalogues = {f"train_{index}": catalogue for index, catalogue in enumerate(training_catalogues(data))}
    with suppress(NothingToScore):
        catalogues[_HELD_OUT] = held_out_catalogue(data)
    groups_by_split: dict[str, list[list[File]]] = {}
    index = {}
    for split, catalogue in catalogues.items():
        groups = [[*video.frames, *video.masks.values()] for video in catalogue.listings]
        # Splits that consist of the same files share one copy of them.
        stored_as = next((other for other in groups_by_split if groups_by_split[other] == groups), split)
        groups_by_split[stored_as] = groups
        index[split] = {
            **catalogue._asdict(),
            "listings": [_listing_to_json(video) for video in catalogue.listings],
            "stored": stored_as,
            "choices": _listing_settings(data, training=split != _HELD_OUT),
        }
    write_packed(folder, groups_by_split, index)


def _listing_to_json(video: Listing) -> list:
    return [video.name, list(video.masks), list(video.given), list(video.submitted)]


def _listing_from_json(record: list, files: list[File]) -> Listing:
    name, labelled_times, given, submitted = record
    frame_count = len(files) - len(labelled_times)
    masks = dict(zip(labelled_times, files[frame_count:], strict=True))
    return Listing(name, files[:frame_count], masks, given, submitted)


def _read_packed_catalogues(root: Path, data: ConfigDict, training: bool) -> list[Catalogue]:
    groups_by_split, index = read_packed(root)
    catalogues = []
    for split in sorted(index):
        is_training_split = split != _HELD_OUT
        if is_training_split != training:
            continue
        fields = dict(index[split])
        for key, value in fields.pop("choices").items():
            if data[key] != value:
                raise UsageError(f"{root} was packed with data.{key}={value}, not {data[key]}. Pack it again.")
        videos = zip(fields.pop("listings"), groups_by_split[fields.pop("stored")], strict=True)
        catalogues.append(Catalogue(listings=[_listing_from_json(record, files) for record, files in videos], **fields))
    if not catalogues:
        raise NothingToScore(f"{root} was packed without held-out videos.")
    return catalogues
