"""Holding out a part of data that has no validation split of its own.

An item's split follows from a hash of its name. Adding data therefore never moves a training item into a held-out
split.
"""

import hashlib
import logging
import math
import os
import unicodedata
from collections.abc import Callable, Collection, Sequence

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.errors import NothingToScore

log = logging.getLogger(__name__)
HELD_OUT_SPLITS = ("val", "valid", "validation", "dev", "test")  # In the order in which one stands in for another.
WHOLE = "all"
FEWEST_TO_DIVIDE = 20  # Of fewer images or recordings, a held-out share would be too small to score.


def _position(name: str) -> float:
    """Returns a name's place in [0, 1)."""
    digest = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", name))).digest()
    return int.from_bytes(digest[:6]) / 2**48


def hold_out(names: Collection[str], *shares: float) -> list[set[str]]:
    """Returns one set of names for each share. The names in none of them are for training.

    Each share above 0 gets at least one name, as long as one is left for training.
    """
    positions = {name: _position(name) for name in names}
    ordered, parts, start = sorted(positions, key=positions.__getitem__), [], 0
    for number, share in enumerate(shares):
        limit = sum(shares[: number + 1])
        end = max(start + 1, sum(position < limit for position in positions.values())) if share else start
        end = max(start, min(end, len(ordered) - 1))
        parts.append(set(ordered[start:end]))
        start = end
    return parts


def held_out_names(names: Sequence[str], data: ConfigDict) -> set[str]:
    """Returns the names that `data.val_share` holds out."""
    if data.split_version > 1:
        return hold_out(names, data.val_share)[0]
    count = min(math.ceil(data.val_share * len(names)), len(names) - 1)
    return {names[index] for index in np.random.default_rng(0).permutation(len(names))[:count]}


def in_split(names: Sequence[str], held_out: Collection[str], data: ConfigDict, split: str) -> list[int]:
    """Returns the positions of the names in a split: `all`, a held-out one such as `val`, or else the training one."""
    wants_held_out = split in HELD_OUT_SPLITS
    chosen = [index for index, name in enumerate(names) if split == WHOLE or (name in held_out) == wants_held_out]
    if not chosen:
        raise NothingToScore(
            f"{data.root} has no data.split={split}, and data.val_share={data.val_share} holds out none of its "
            f"{len(names)} items. data.split=all scores what is trained on."
        )
    return chosen


def stored_split(split: str, exists: Callable[[str], object]) -> str | None:
    """Returns the name under which the data has a split. A held-out one that it lacks is replaced by another."""
    found = next(filter(exists, (split, *HELD_OUT_SPLITS) if split in HELD_OUT_SPLITS else (split,)), None)
    if found not in (split, None):
        log.info("The data has no %r split, so its %r split is used.", split, found)
    return found


def needs_holding_out(data: ConfigDict, train_split: str, exists: Callable[[str], object]) -> bool:
    """Whether the training split must give up `data.val_share`, because the data has no other split to evaluate."""
    evaluated = () if data.split in (train_split, WHOLE) else (data.split,)
    return not any(map(exists, (*evaluated, *HELD_OUT_SPLITS)))
