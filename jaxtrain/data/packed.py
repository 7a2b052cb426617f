"""Groups of files as a tensorflow-datasets data set in ArrayRecord format, without TensorFlow.

A record holds the raw bytes of one group's files, so that only the files in use are decoded; tfds's own image
feature would also turn a palette mask into colours. The data set's metadata holds a JSON index of the groups.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
    name: str
    read_bytes: Callable[[], bytes]

    @property
    def stem(self) -> str:
        return PurePath(self.name).stem

    def __str__(self) -> str:
        return self.name


def write_packed(folder: Path, splits: Mapping[str, Sequence[Sequence[File]]], index: Any) -> None:
    """Writes each split's groups, in order, into an empty folder, with `index` as JSON beside them."""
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
    """What `write_packed` was given. Files are read on demand."""
    builder = open_builder(folder)
    metadata = builder.info.metadata
    if not metadata or "names" not in metadata:
        raise UsageError(f"{folder} is a tfds data set, but not one that --mode=pack wrote.")
    if (version := metadata["format_version"]) > _FORMAT_VERSION:
        raise UsageError(f"{folder} has format {version}; this jaxtrain reads up to {_FORMAT_VERSION}. Upgrade it.")

    def groups(split: str) -> list[list[File]]:
        source = builder.as_data_source(split)
        record = ByteCache(lambda number: list(source[number]["files"]), _CACHED_BYTES)
        return [
            [PackedFile(f"{folder}:{name}", lambda n=number, i=index: record(n)[i]) for index, name in enumerate(names)]  # type: ignore[misc]
            for number, names in enumerate(metadata["names"][split])
        ]

    return {split: groups(split) for split in metadata["names"]}, metadata["index"]
