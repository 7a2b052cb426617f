"""Listing the images of a split, with their labels still as text."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data import scenes, tfds
from jaxtrain.data.images import PICTURE_SUFFIXES, list_folders, list_pictures, read_frame
from jaxtrain.data.labelled.csv_labels import EXPECTED_LAYOUTS, read_label_table
from jaxtrain.data.labelled.table_checks import check_table, has_named_columns
from jaxtrain.data.labelled.targets import Label, class_names_in
from jaxtrain.data.packed import PackedFile
from jaxtrain.data.splits import holdout_split_indices, needs_holding_out, resolve_split_name
from jaxtrain.errors import NothingToScore, UsageError, join_first_few, require_choice


class Listing(NamedTuple):
    """The images of one split. Their pixels are read on demand."""

    names: Sequence[str]
    read: Callable[[int], np.ndarray]  # Returns the image with that index, RGB uint8 (H, W, 3).
    labels: Sequence[Label]  # This is empty for unlabelled images.
    columns: Sequence[str] = ()  # The names of the label columns, if a CSV header gives them.
    classes: Sequence[str] = ()  # The class names, if the data set declares them.


def list_split(data: ConfigDict, split: str) -> Listing:
    """Lists a split. If the data has only the training split, `data.val_share` of that is held out."""
    if not data.root:
        return _list_generated(data, split)
    root = Path(data.root).expanduser()
    if not root.exists():
        raise UsageError(f"data.root={root} does not exist.")
    locate = partial(_locate, data, root)
    if needs_holding_out(data, split, locate):
        return _cut_from_training_split(_read_split(data, root, data.train_split), data, split)
    return _read_split(data, root, resolve_split_name(split, locate, data.train_split) or split)


def list_unlabelled(path: Path) -> Listing:
    """Lists a single image, or the images in a folder and its subfolders."""
    if path.is_file():
        return _listing_of_files([path.name], [path], labels=[])
    files = list_pictures(path)
    if not files:
        raise UsageError(
            f"--input={path} is neither an image nor a folder with images ({', '.join(PICTURE_SUFFIXES)})."
        )
    return _listing_of_files([file.relative_to(path).as_posix() for file in files], files, labels=[])


def _listing_of_files(
    names: Sequence[str], files: Sequence[Path], labels: Sequence[Label], columns: Sequence[str] = ()
) -> Listing:
    return Listing(names, lambda index: read_frame(files[index]), labels, columns)


def _locate(data: ConfigDict, root: Path, split: str) -> Path | None:
    """Returns the tfds data set, the CSV file or the folder of class folders that holds a split, or None."""
    training = split == data.train_split
    if tfds.is_tfds(root):
        return root if split in tfds.open_builder(root).info.splits else None
    if root.is_file() and (training or root.stem == split):
        return root
    table = (root.parent if root.is_file() else root) / f"{split}.csv"
    if table.is_file():
        return table
    folder = root / split
    if folder.is_dir() and (training or list_folders(folder)):
        return folder
    subfolders = list_folders(root)
    holds_class_folders = subfolders and not any(map(list_folders, subfolders))
    return root if training and holds_class_folders else None


def _read_split(data: ConfigDict, root: Path, split: str) -> Listing:
    training = split == data.train_split
    missing_split_error = UsageError if training else NothingToScore
    if tfds.is_tfds(root):
        return _list_tfds(root, split, data.label_columns, missing_split_error)
    location = _locate(data, root, split)
    if location is None:
        key = "data.train_split" if training else "data.split"
        contents = join_first_few(path.name for path in (*list_folders(root), *sorted(root.glob("*.csv"))))
        raise missing_split_error(
            f"{root} has no {key}={split}, but {contents or 'no folder or CSV'}. {EXPECTED_LAYOUTS}"
        )
    if location.is_file():
        table = read_label_table(location, data.label_columns)
        if not any(label.cells for label in table.labels):
            raise missing_split_error(f"No row of {location} has a label. Its label column is missing or empty.")
        check_table(location, table, data)
        if not training and has_named_columns(table, data):
            _require_training_columns(data, root, location, table.columns)
        return _listing_of_files(table.names, table.files, table.labels, table.columns)
    return _list_class_folders(location)


def _require_training_columns(data: ConfigDict, root: Path, path: Path, columns: Sequence[str]) -> None:
    """Refuses a held-out table whose header names other quantities than the training table's."""
    training_table = _locate(data, root, data.train_split)
    if not columns or sorted(columns) == sorted(data.classes):
        return
    expected = data.classes
    if training_table and training_table.is_file():
        expected = read_label_table(training_table, data.label_columns).columns
    # Classes that are named by their place come from a table without a header.
    if expected and not expected[0].startswith("column ") and list(columns) != list(expected):
        raise UsageError(f"{path} has the label columns {join_first_few(columns)}, and not {join_first_few(expected)}.")


def _cut_from_training_split(listing: Listing, data: ConfigDict, split: str) -> Listing:
    """Returns the trained or the held-out part of the training split. No class is held out entirely."""

    def images_of_untrained_classes(held_out: set[str]) -> set[str]:
        images = [(name, set(class_names_in(label))) for name, label in zip(listing.names, listing.labels, strict=True)]
        trained_classes = set().union(*(classes for name, classes in images if name not in held_out))
        return {name for name, classes in images if not classes <= trained_classes}

    always_trained = None if data.kind == "regression" else images_of_untrained_classes
    indices = holdout_split_indices(listing.names, data, split, always_trained)
    return listing._replace(
        names=[listing.names[index] for index in indices],
        read=lambda index: listing.read(indices[index]),
        labels=[listing.labels[index] for index in indices],
    )


def _list_generated(data: ConfigDict, split: str) -> Listing:
    if data.kind != "multiclass":
        raise UsageError(f"data.kind={data.kind} cannot go with an empty data.root: generated data is multiclass.")
    counts = {"train": data.generated.train, "test": data.generated.test}
    require_choice("split of the generated data", split, counts)
    side = data.size
    class_count = len(scenes.CLASSES)

    def read(index: int) -> np.ndarray:
        rng = np.random.default_rng([split == "train", index])
        return scenes.classification_image(rng, side, index % class_count)

    names = [f"{split}{index:05d}" for index in range(counts[split])]
    labels = [Label(name, [scenes.CLASSES[index % class_count]]) for index, name in enumerate(names)]
    return Listing(names, read, labels, classes=scenes.CLASSES)


def _list_class_folders(folder: Path) -> Listing:
    files, labels = [], []
    for class_folder in list_folders(folder):
        for file in list_pictures(class_folder):
            files.append(file)
            labels.append(Label.of(class_folder, class_folder.name))
    if not files:
        raise UsageError(f"{folder} has no folder of images. {EXPECTED_LAYOUTS}")
    return _listing_of_files([file.relative_to(folder).as_posix() for file in files], files, labels)


def _list_tfds(root: Path, split: str, label_columns: Sequence[str], missing_split_error: type[UsageError]) -> Listing:
    builder = tfds.open_builder(root)
    splits = list(builder.info.splits)
    if split not in splits:
        raise missing_split_error(f"{root} has no split {split!r}, but {join_first_few(splits)}.")
    features = builder.info.features
    image_key, label_key = builder.info.supervised_keys or ("image", "label")
    if label_columns:
        label_key = label_columns[0]
    for key in (image_key, label_key):
        require_choice(f"feature of {root}", key, list(features.keys()))
    try:
        records = builder.as_data_source(split, decoders={image_key: tfds.import_tfds().decode.SkipDecoding()})
    except NotImplementedError as error:
        raise UsageError(f"Cannot read {root}. Prepare it with `tfds build --file_format=array_record`.") from error
    names = [f"{split}{index}" for index in range(len(records))]
    classes = getattr(features[label_key], "names", [])

    def read_label(index: int) -> Label:
        values = np.ravel(records[index][label_key]).tolist()
        cells = [classes[value] if classes and value >= 0 else str(value) for value in values]
        return Label(f"{root}: {names[index]}", cells)

    def read_image(index: int) -> np.ndarray:
        return read_frame(PackedFile(f"{root}: {names[index]}", lambda: records[index][image_key]))

    return Listing(names, read_image, [read_label(index) for index in range(len(records))], classes=classes)
