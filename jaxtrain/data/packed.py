"""Packing groups of files into a tensorflow-datasets (tfds) data set in ArrayRecord format, without TensorFlow.

Each record holds the raw bytes of one group's files, so that only the files in use are decoded. The `Image` feature of
tfds would decode all of them, and would turn a palette mask into colours. The metadata holds a JSON index.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from jaxtrain.data.cache import GIB, ByteCache
from jaxtrain.data.images import File
from jaxtrain.data.tfds import import_tfds, open_builder
from jaxtrain.errors import UsageError

_FORMAT_VERSION = 1
_CACHED_BYTES = GIB // 2


@dataclass(frozen=True)
class PackedFile:
    """A `File` whose bytes come from a record of a tfds data set."""

    name: str
    read_bytes: Callable[[], bytes]

    @property
    def stem(self) -> str:
        return PurePath(self.name).stem

    def __str__(self) -> str:
        return self.name


def write_packed(folder: Path, splits: Mapping[str, Sequence[Sequence[File]]], index: Any) -> None:
    """Writes each split's groups of files, in order, into an empty folder, and stores `index` as JSON metadata."""
    tfds = import_tfds()
    names = {split: [[str(file) for file in group] for group in groups] for split, groups in splits.items()}

    class FileGroups(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined, call-arg]
        VERSION = tfds.core.Version("1.0.0")
        name = "file_groups"

        def _info(self) -> Any:
            features = tfds.features.FeaturesDict(
                {"files": tfds.features.Sequence(tfds.features.Tensor(shape=(), dtype=np.str_))}
            )
            metadata = tfds.core.MetadataDict(format_version=_FORMAT_VERSION, names=names, index=index)
            return tfds.core.DatasetInfo(builder=self, features=features, metadata=metadata, disable_shuffling=True)

        def _split_generators(self, _: Any) -> dict[str, Iterator]:
            return {split: self._generate_examples(groups) for split, groups in splits.items()}

        def _generate_examples(self, groups: Sequence[Sequence[File]]) -> Iterator[tuple[int, dict]]:
            for number, group in enumerate(groups):
                yield number, {"files": [file.read_bytes() for file in group]}

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        builder = FileGroups(data_dir=scratch, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        Path(builder.data_dir).replace(folder)


def read_packed(folder: Path) -> tuple[dict[str, list[list[File]]], Any]:
    """Returns the `splits` and the `index` that were passed to `write_packed`. The files are read lazily."""
    builder = open_builder(folder)
    metadata = builder.info.metadata
    if not metadata or "names" not in metadata:
        raise UsageError(f"{folder} is a tfds data set, but not one that --mode=pack wrote.")
    version = metadata["format_version"]
    if version > _FORMAT_VERSION:
        raise UsageError(f"{folder} has format {version}; this jaxtrain reads up to {_FORMAT_VERSION}. Upgrade it.")

    splits = {
        split: _open_groups(folder, builder.as_data_source(split), names) for split, names in metadata["names"].items()
    }
    return splits, metadata["index"]


def _open_groups(folder: Path, records: Any, names_by_group: Sequence[Sequence[str]]) -> list[list[File]]:
    read_group = ByteCache(lambda group: list(records[group]["files"]), _CACHED_BYTES)

    def read_file(group: int, position: int) -> bytes:
        return read_group(group)[position]

    return [
        [PackedFile(f"{folder}:{name}", partial(read_file, group, position)) for position, name in enumerate(names)]
        for group, names in enumerate(names_by_group)
    ]
