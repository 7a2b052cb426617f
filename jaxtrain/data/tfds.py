"""Access to local tensorflow-datasets (tfds) data sets in ArrayRecord format, which needs no TensorFlow."""

from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseError

from jaxtrain.errors import UsageError, import_extra


def import_tfds() -> Any:
    tfds = import_extra("tensorflow_datasets", "tfds", "A tfds data set")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Reading local files must not contact Google Cloud Storage.
    return tfds


def is_tfds(folder: Path) -> bool:
    return (folder / "dataset_info.json").is_file()


def open_builder(folder: Path) -> Any:
    try:
        return import_tfds().builder_from_directory(folder)
    except (OSError, ValueError, ParseError, RecursionError) as error:
        raise UsageError(f"Cannot open {folder} as a tfds data set: {error}") from error
