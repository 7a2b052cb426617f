"""From `data.root` to the files of the data sets that a run uses, in folders or packed."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxtrain.data.images import File
from jaxtrain.data.packed import read_packed, write_packed
from jaxtrain.data.tfds import is_tfds
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.vos.data import layouts
from jaxtrain.recipes.vos.data.videos import Listing


class Catalogue(NamedTuple):
    """One split of one data set."""

    kind: str
    listings: list[Listing]
    one_object: bool = False  # DAVIS 2016 merges all objects.
    also_trained_on: bool = False  # The data has no splits, so this holds all of its videos.


def is_static(data: ConfigDict) -> bool:
    return "static" in data.sets


def _root(data: ConfigDict) -> Path:
    root = Path(data.root).expanduser()
    if not root.is_dir():
        raise UsageError(f"data.root={data.root} is not a folder.")
    return root


def _collection(root: Path) -> dict[str, Path]:
    """The data sets by name, if the root holds several as the original lays them out."""
    return {name: root / folder for name, folder in layouts.COLLECTION.items() if (root / folder).is_dir()}


def _member(root: Path, name: str) -> Path:
    if name not in _collection(root):
        raise UsageError(f"The {name} data set is needed, but {root} has no {layouts.COLLECTION[name]}/ folder.")
    return _collection(root)[name]


def _catalogue(root: Path, data: ConfigDict, split: str, training: bool) -> Catalogue:
    kind, listings = layouts.kind_of(root), layouts.list_videos(root, data, split, training)
    one_object = kind == "davis" and layouts.is_davis_2016(root, data.davis)
    return Catalogue(kind, listings, one_object, kind == "folders" and not layouts.split_folders(root, data))


def training_catalogues(data: ConfigDict) -> list[Catalogue]:
    root = _root(data)
    if is_tfds(root):
        return _unpacked(root, data, training=True)
    names = data.sets or [name for name in _collection(root) if name != "static"] or ["davis"]
    roots = [_member(root, name) for name in names] if _collection(root) or len(names) > 1 else [root]
    found = [_catalogue(path, data, data.train_split, training=True) for path in roots]
    if is_static(data):
        return [_as_single_images(catalogue) for catalogue in found]
    if data.sets and found[0].kind not in (*data.sets, "folders"):
        raise UsageError(f"This stage trains on {data.sets[0]}, but {root} is laid out as {found[0].kind}.")
    return found


def _as_single_images(catalogue: Catalogue) -> Catalogue:
    """Each labelled frame as a video of its own."""
    images = [
        Listing(f"{video.name}/{mask.stem}", [video.frames[position]], {0: mask}, given=[0])
        for video in catalogue.listings
        for position, mask in video.masks.items()
    ]
    return catalogue._replace(listings=images)


def held_out_catalogue(data: ConfigDict) -> Catalogue:
    root = _root(data)
    if is_tfds(root):
        return _unpacked(root, data, training=False)[0]
    if sets := _collection(root):
        videos = [name for name in sets if name != "static"]
        if not (videos or data.test_set):
            raise NothingToScore(f"{root} holds only static images.")
        root = _member(root, data.test_set or videos[0])
    found = _catalogue(root, data, data.split, training=False)
    if found.also_trained_on and is_static(data):
        raise NothingToScore(f"This stage takes {root} as static images. For videos, pass --config.data.sets=.")
    return found


def shares_videos(catalogue: Catalogue, data: ConfigDict) -> bool:
    """Whether this config also trains on any of the catalogue's videos, as on DAVIS's `val` in its `trainval`."""
    if data.split == data.train_split:
        return True
    if catalogue.kind != "davis":
        return False
    try:
        trained = {
            video.name for found in training_catalogues(data) for video in found.listings if found.kind == "davis"
        }
    except UsageError:  # Data that is only evaluated needs no training split.
        return False
    return any(video.name in trained for video in catalogue.listings)


def _choices(data: ConfigDict, training: bool) -> dict[str, Any]:
    """The settings that decide which files are listed. A packed data set is one answer to them."""
    keys = ("sets", "train_split") if training else ("test_set", "split", "youtube.all_frames")
    return {key: data[key] for key in (*keys, "davis.year", "davis.resolution", "youtube.year")}


def pack(data: ConfigDict, folder: Path) -> None:
    """Packs the files that this config trains and evaluates on."""
    catalogues = {f"train_{number}": found for number, found in enumerate(training_catalogues(data))}
    with suppress(NothingToScore):
        catalogues["held_out"] = held_out_catalogue(data)
    files: dict[str, list[list[File]]] = {}
    index = {}
    for split, catalogue in catalogues.items():
        groups = [[*video.frames, *video.masks.values()] for video in catalogue.listings]
        stored = next((other for other in files if files[other] == groups), split)  # The same videos go in once.
        files[stored] = groups
        videos = [[x.name, list(x.masks), list(x.given), list(x.submitted)] for x in catalogue.listings]
        index[split] = {
            **catalogue._asdict(),
            "listings": videos,
            "stored": stored,
            "choices": _choices(data, split != "held_out"),
        }
    write_packed(folder, files, index)


def _unpacked(root: Path, data: ConfigDict, training: bool) -> list[Catalogue]:
    files, index = read_packed(root)
    catalogues = []
    for split in sorted(split for split in index if (split != "held_out") == training):
        entry = dict(index[split])
        for key, value in entry.pop("choices").items():
            if data[key] != value:
                raise UsageError(f"{root} was packed with data.{key}={value}, not {data[key]}. Pack it again.")
        listings = []
        for (name, labelled, given, submitted), group in zip(
            entry.pop("listings"), files[entry.pop("stored")], strict=True
        ):
            count = len(group) - len(labelled)
            listings.append(
                Listing(name, group[:count], dict(zip(labelled, group[count:], strict=True)), given, submitted)
            )
        catalogues.append(Catalogue(listings=listings, **entry))
    if not catalogues:
        raise NothingToScore(f"{root} was packed without held-out videos.")
    return catalogues
