"""Labelled images as a training source and as ordered batches for evaluation."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.validation import require_bounds
from jaxtrain.data.ahead import prefetch
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.labelled.listing import Listing, list_split
from jaxtrain.data.labelled.settings import CACHE
from jaxtrain.data.labelled.targets import KINDS, encode, find_classes
from jaxtrain.data.labelled.transforms import Example, make_pipeline
from jaxtrain.errors import UsageError, join_first_few, require_choice

_BOUNDS: dict[str, tuple[float, float]] = {
    "data.size": (8, 4096),
    "data.generated.train": (1, 10**7),
    "data.generated.test": (1, 10**7),
    "data.val_share": (0, 0.99),
    "data.cached_gb": (0, math.inf),
}


def check_data(data: ConfigDict) -> None:
    """Raises `UsageError` if the config's `data` section is invalid."""
    require_choice("data.kind", data.kind, KINDS)
    require_bounds(ConfigDict({"data": data}), _BOUNDS)
    for key in ("train_transforms", "test_transforms"):
        make_pipeline(f"data.{key}", [entry for entry in data[key] if entry != CACHE], data.size)
    count = len(data.classes)
    if count != len(set(data.classes)):
        raise UsageError(f"data.classes names a class twice: {join_first_few(data.classes, 20)}.")
    count_is_wrong = (data.kind == "binary" and count != 2) or (data.kind == "multiclass" and count < 2)
    if data.classes and count_is_wrong:
        raise UsageError(
            f"data.kind={data.kind} cannot go with the {count} data.classes {join_first_few(data.classes)}."
        )


def training_classes(data: ConfigDict) -> list[str]:
    """Returns the names of the classes, or of the regression targets, in the training split."""
    listing = list_split(data, data.train_split)
    classes = list(listing.classes) or find_classes(data.kind, listing.labels, listing.columns)
    if not classes:
        raise UsageError(f"{listing.labels[0].where} has no label, and neither has any other. Rows are `file,label`.")
    return classes


class LabelledImages:
    """A `Source` whose examples hold `image`, RGB uint8 (size, size, 3), and `target`.

    A target is a class index for multiclass and binary data, and otherwise float32 (classes,). Unlabelled images get 0.
    """

    def __init__(self, data: ConfigDict, listing: Listing, training: bool = False):
        self.names = listing.names
        if listing.labels:
            self.targets = encode(data.kind, listing.labels, listing.columns, data.classes)
        else:
            self.targets = np.zeros(len(listing.names), np.int32)
        self._size = data.size
        self._threads = data.threads

        self._transforms_key = "data.train_transforms" if training else "data.test_transforms"
        transforms = data.train_transforms if training else data.test_transforms
        if CACHE in transforms:
            marker = transforms.index(CACHE)
            cached, uncached = transforms[:marker], transforms[marker + 1 :]
            cache_bytes = cache_budget(data.cached_gb)
        else:
            cached, uncached = [], transforms
            cache_bytes = 0
        preprocess = make_pipeline(self._transforms_key, cached, data.size)
        self._augment = make_pipeline(self._transforms_key, uncached, data.size)

        def load(entry: int) -> Example:
            return preprocess(Example(listing.read(entry), self.targets[entry]), np.random.default_rng(entry))

        self._load = ByteCache(load, cache_bytes)

    @classmethod
    def of_split(cls, data: ConfigDict, split: str, training: bool = False) -> "LabelledImages":
        return cls(data, list_split(data, split), training)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, entry: int) -> str:
        return self.names[entry]

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        image, target = self._augment(self._load(entry), rng)
        if image.shape != (self._size, self._size, 3):
            raise UsageError(
                f"{self._transforms_key} leaves {self.names[entry]} at {image.shape[0]}, {image.shape[1]} pixels, "
                f"and data.size={self._size}. Resize it, and end with a crop."
            )
        return {"image": image, "target": target}

    def batches(self, size: int, entries: Sequence[int] | None = None) -> Iterator[dict[str, np.ndarray]]:
        """Yields the entries, by default all, in order and in batches of `size`. The last batch may be smaller."""
        if entries is None:
            entries = range(len(self))

        def seeded_example(entry: int) -> dict[str, np.ndarray]:
            return self.example(entry, np.random.default_rng(entry))

        with ThreadPoolExecutor(self._threads) as executor:

            def load_batch(start: int) -> dict[str, np.ndarray]:
                examples = list(executor.map(seeded_example, entries[start : start + size]))
                return {key: np.stack([example[key] for example in examples]) for key in examples[0]}

            yield from prefetch(map(load_batch, range(0, len(entries), size)))
