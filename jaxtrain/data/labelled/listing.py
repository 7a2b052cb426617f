"""Which images a split has, and their labels as text."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data import scenes, tfds
from jaxtrain.data.images import PICTURE_SUFFIXES, list_folders, list_pictures, read_frame
from jaxtrain.data.labelled.targets import Label, names_in, number
from jaxtrain.data.packed import PackedFile
from jaxtrain.data.splits import (
    needs_holding_out,
    share_of_training_split,
    stored_split,
)
from jaxtrain.data.tables import Row, read_table
from jaxtrain.errors import NothingToScore, UsageError, require_choice, some

_LAYOUTS = "Expected SPLIT/CLASS/image.jpg, SPLIT.csv with rows of `file,label`, or a tfds data set's folder."


class Listing(NamedTuple):
    names: Sequence[str]
    read: Callable[[int], np.ndarray]  # RGB uint8 (H, W, 3).
    labels: Sequence[Label]
    columns: Sequence[str] = ()  # The labels' names, where a header gives them.
    classes: Sequence[str] = ()  # Where the data set declares them.


def list_split(data: ConfigDict, split: str) -> Listing:
    """Lists a split. If the data has only the training one, `data.val_share` of that is held out."""
    if not data.root:
        return _generated(data, split)
    if not (root := Path(data.root).expanduser()).exists():
        raise UsageError(f"data.root={root} does not exist.")
    locate = partial(_locate, data, root)
    if needs_holding_out(data, split, locate):
        return _share(_read_split(data, root, data.train_split), data, split)
    return _read_split(data, root, stored_split(split, locate, data.train_split) or split)


def _locate(data: ConfigDict, root: Path, split: str) -> Path | None:
    """Returns the tfds data set, the CSV file or the folder of class folders that holds a split."""
    training = split == data.train_split
    if tfds.is_tfds(root):
        return root if split in tfds.open_builder(root).info.splits else None
    if root.is_file() and (training or root.stem == split):
        return root
    if (table := (root.parent if root.is_file() else root) / f"{split}.csv").is_file():
        return table
    is_flat = bool(list_folders(root)) and not any(map(list_folders, list_folders(root)))
    if (root / split).is_dir() and (training or list_folders(root / split)):
        return root / split
    return root if training and is_flat else None


def _read_split(data: ConfigDict, root: Path, split: str) -> Listing:
    training = split == data.train_split
    if tfds.is_tfds(root):
        return _from_tfds(root, split, training, data.label_columns)
    if place := _locate(data, root, split):
        return _from_csv(place, data.label_columns) if place.is_file() else _from_folders(place)
    found = [path.name for path in (*list_folders(root), *sorted(root.glob("*.csv")))]
    key, error = ("data.train_split", UsageError) if training else ("data.split", NothingToScore)
    raise error(f"{root} has no {key}={split}, but {some(found) or 'no folder or CSV'}. {_LAYOUTS}")


def _share(listing: Listing, data: ConfigDict, split: str) -> Listing:
    def with_unique_labels(held_out: set[str]) -> set[str]:
        labels = [(name, set(names_in(label))) for name, label in zip(listing.names, listing.labels, strict=True)]
        trained = {label for name, own in labels if name not in held_out for label in own}
        return {name for name, own in labels if not own <= trained}

    chosen = share_of_training_split(
        listing.names, data, split, None if data.kind == "regression" else with_unique_labels
    )
    return listing._replace(
        names=[listing.names[index] for index in chosen],
        read=lambda index: listing.read(chosen[index]),
        labels=[listing.labels[index] for index in chosen],
    )


def list_unlabelled(path: Path) -> Listing:
    """An image, or those in a folder and below it."""
    files = [path] if path.is_file() else list_pictures(path)
    if not files:
        raise UsageError(
            f"--input={path} is neither an image nor a folder with images ({', '.join(PICTURE_SUFFIXES)})."
        )
    names = [path.name] if path.is_file() else [file.relative_to(path).as_posix() for file in files]
    return Listing(names, lambda index: read_frame(files[index]), [])


def _generated(data: ConfigDict, split: str) -> Listing:
    if data.kind != "multiclass":
        raise UsageError(f"data.kind={data.kind} cannot go with an empty data.root: generated data is multiclass.")
    sizes = {"train": data.generated.train, "test": data.generated.test}
    require_choice("split of the generated data", split, sizes)
    names = [f"{split}{index:05d}" for index in range(sizes[split])]

    def read(index: int) -> np.ndarray:
        return scenes.portrait(np.random.default_rng([split == "train", index]), data.size, index % len(scenes.CLASSES))

    labels = [Label(name, [scenes.CLASSES[index % len(scenes.CLASSES)]]) for index, name in enumerate(names)]
    return Listing(names, read, labels, classes=scenes.CLASSES)


def _from_folders(folder: Path) -> Listing:
    files = [(file, inner) for inner in list_folders(folder) for file in list_pictures(inner)]
    if not files:
        raise UsageError(f"{folder} has no folder of images. {_LAYOUTS}")
    names = [file.relative_to(folder).as_posix() for file, _ in files]
    return Listing(names, lambda index: read_frame(files[index][0]), [Label.of(x, x.name) for _, x in files])


def _find_image(table: Path, name: str) -> Path | None:
    """Beside the table, in a folder of its name, or in `images`. The name may lack its suffix."""
    folders, name = (table.parent, table.with_suffix(""), table.parent / "images"), name.replace("\\", "/")
    suffixes = (
        [""] if name.lower().endswith(PICTURE_SUFFIXES) else [*PICTURE_SUFFIXES, *map(str.upper, PICTURE_SUFFIXES)]
    )
    candidates = (folder / (name + suffix) for folder in folders for suffix in suffixes)
    return next((path for path in candidates if os.path.isfile(path)), None)  # noqa: PTH113 (takes any text)


def _first_data_row(table: Path, rows: Sequence[Row]) -> int:
    """What comes before it is a title or a header. A row whose image is missing still looks like data."""
    for index, (_, (name, *cells)) in enumerate(rows):
        is_image = name.lower().endswith(PICTURE_SUFFIXES) or _find_image(table, name)
        if is_image or any(map(math.isfinite, map(number, cells[:1]))):
            return index
        if cells and any(cells[:1] == later.cells[1:2] for later in rows[index + 1 :]):
            return index
    raise UsageError(f"{table} has no row that begins with the name of an image. {_LAYOUTS}")


def _from_csv(table: Path, chosen: Sequence[str]) -> Listing:
    rows = read_table(table, lambda name: bool(_find_image(table, name)))
    first = _first_data_row(table, rows)
    headers = [cells for _, cells in rows[:first] if len(set(cells)) == len(cells)]
    named = [cells for cells in headers if cells[0]] or headers  # A row of units has nothing over the files.
    columns, rows = named[-1][1:] if named else [], rows[first:]
    if chosen and not columns:
        raise UsageError(f"data.label_columns={chosen} needs a header, and {table} has none.")
    for name in chosen:
        require_choice(f"column of {table}", name, columns)
    files, labels = [], []
    for where, (name, *cells) in rows:
        if (file := _find_image(table, name)) is None:
            raise UsageError(
                f"{where}: there is no image {name!r} in {table.parent}, or in its {table.stem}/ or images/."
            )
        by_name = dict(zip(columns, cells, strict=False))
        files.append(file)
        labels.append(Label.of(where, *([by_name.get(column, "") for column in chosen] or cells)))
    return Listing([row.cells[0] for row in rows], lambda index: read_frame(files[index]), labels, chosen or columns)


def _from_tfds(root: Path, split: str, training: bool, chosen: Sequence[str]) -> Listing:
    builder = tfds.open_builder(root)
    features, splits = builder.info.features, list(builder.info.splits)
    if split not in splits:
        raise (UsageError if training else NothingToScore)(f"{root} has no split {split!r}, but {some(splits)}.")
    image_key, label_key = builder.info.supervised_keys or ("image", "label")
    label_key = chosen[0] if chosen else label_key
    for key in (image_key, label_key):
        require_choice(f"feature of {root}", key, list(features.keys()))
    try:
        records = builder.as_data_source(split, decoders={image_key: tfds.import_tfds().decode.SkipDecoding()})
    except NotImplementedError as error:
        raise UsageError(f"Cannot read {root}. Prepare it with `tfds build --file_format=array_record`.") from error
    names, classes = [f"{split}{index}" for index in range(len(records))], getattr(features[label_key], "names", [])

    def label(index: int) -> Label:
        values = np.ravel(records[index][label_key]).tolist()
        return Label(f"{root}: {names[index]}", [classes[x] if classes and x >= 0 else str(x) for x in values])

    def read(index: int) -> np.ndarray:
        return read_frame(PackedFile(f"{root}: {names[index]}", lambda: records[index][image_key]))

    return Listing(names, read, list(map(label, range(len(records)))), classes=classes)
