"""Any sequence as training data: a list, or a map-style data set of grain, Hugging Face or PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.errors import UsageError


class SequenceSource:
    """A `Source` whose examples are a sequence's items: dicts or tuples of anything that converts to an array."""

    def __init__(self, items: Any):
        if isinstance(items, Mapping) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
            raise UsageError(
                f"The task's source is a {type(items).__name__}. Resuming needs random access, so give one split as "
                "a sequence of examples, or an object with `__len__` and `example`."
            )
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def example(self, entry: int, rng: np.random.Generator) -> Any:
        item = self._items[entry]
        if isinstance(item, Mapping):
            return {key: _as_array(f"{key!r} of entry {entry}", value) for key, value in item.items()}
        if isinstance(item, tuple):
            return tuple(_as_array(f"Item {index} of entry {entry}", value) for index, value in enumerate(item))
        return _as_array(f"Entry {entry}", item)


def _as_array(where: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        raise UsageError(f"{where} is {value!r:.60}, and a batch holds only numbers. Convert or remove it.")
    return array
