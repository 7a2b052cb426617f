"""A split as the engine and the evaluators read it."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.validation import require_bounds
from jaxtrain.data.ahead import ahead
from jaxtrain.data.cache import ByteCache, cache_budget
from jaxtrain.data.labelled.listing import Listing, list_split
from jaxtrain.data.labelled.settings import CACHE
from jaxtrain.data.labelled.targets import KINDS, encode, find_classes
from jaxtrain.data.labelled.transforms import Example, pipeline
from jaxtrain.errors import UsageError, require_choice, some


def check_data(data: ConfigDict) -> None:
    require_choice("data.kind", data.kind, KINDS)
    bounds: dict[str, tuple[float, float]] = {
        "data.size": (8, 4096),
        "data.generated.train": (1, 10**7),
        "data.generated.test": (1, 10**7),
    }
    bounds |= {"data.val_share": (0, 0.99), "data.cached_gb": (0, math.inf)}
    require_bounds(ConfigDict({"data": data}), bounds)
    for key in ("train_transforms", "test_transforms"):
        pipeline(f"data.{key}", [entry for entry in data[key] if entry != CACHE], data.size)
    count = len(data.classes)
    if count != len(set(data.classes)):
        raise UsageError(f"data.classes names a class twice: {some(data.classes, 20)}.")
    if count and ((data.kind == "binary" and count != 2) or (data.kind == "multiclass" and count < 2)):
        raise UsageError(f"data.kind={data.kind} cannot go with the {count} data.classes {some(data.classes)}.")


def training_classes(data: ConfigDict) -> list[str]:
    listing = list_split(data, data.train_split)
    if classes := list(listing.classes) or find_classes(data.kind, listing.labels, listing.columns):
        return classes
    raise UsageError(f"{listing.labels[0].where} has no label, and neither has any other. Rows are `file,label`.")


class LabelledImages:
    """Examples of `image`, RGB uint8 (size, size, 3), and `target`, as `targets.encode` gives it."""

    def __init__(self, data: ConfigDict, listing: Listing, training: bool = False):
        self.names, self._size, self._threads = listing.names, data.size, data.threads
        unlabelled = np.zeros(len(listing.names), np.int32)
        self.targets = (
            encode(data.kind, listing.labels, listing.columns, data.classes) if listing.labels else unlabelled
        )
        self._key = "data.train_transforms" if training else "data.test_transforms"
        entries = data[self._key.removeprefix("data.")]
        split = entries.index(CACHE) if CACHE in entries else -1
        early = pipeline(self._key, entries[: max(split, 0)], data.size)
        self._late = pipeline(self._key, entries[split + 1 :], data.size)

        def prepared(entry: int) -> Example:
            return early(Example(listing.read(entry), self.targets[entry]), np.random.default_rng(entry))

        self._prepared = ByteCache(prepared, cache_budget(data.cached_gb, data.workers) * (CACHE in entries))

    @classmethod
    def of_split(cls, data: ConfigDict, split: str, training: bool = False) -> "LabelledImages":
        return cls(data, list_split(data, split), training)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, entry: int) -> str:
        return self.names[entry]

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        image, target = self._late(self._prepared(entry), rng)
        if image.shape != (self._size, self._size, 3):
            raise UsageError(
                f"{self._key} leaves {self.names[entry]} at {some(map(str, image.shape[:2]))} pixels, and "
                f"data.size={self._size}. Resize it, and end with a crop."
            )
        return {"image": image, "target": target}

    def batches(self, size: int, entries: Sequence[int] | None = None) -> Iterator[dict[str, np.ndarray]]:
        """In order, with a last short one."""
        entries = range(len(self)) if entries is None else entries

        def batch(first: int) -> dict[str, np.ndarray]:
            examples = list(
                threads.map(lambda x: self.example(x, np.random.default_rng(x)), entries[first : first + size])
            )
            return {key: np.stack([example[key] for example in examples]) for key in examples[0]}

        with ThreadPoolExecutor(self._threads) as threads:
            yield from ahead(map(batch, range(0, len(entries), size)))
