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
SPLIT_RULE_KEYS = (
    "data.val_share",
    "data.test_share",
    "data.split_version",
)  # Those that a recipe has decide its splits.
_FEWEST_TO_DIVIDE = 20  # Of fewer images or recordings, a held-out share would be too small to score.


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


def share_of_training_split(
    names: Sequence[str],
    data: ConfigDict,
    split: str,
    always_trained: Callable[[set[str]], set[str]] | None = None,
    examples: int = 0,
) -> list[int]:
    """Returns the positions of a split's names, for data that has only a training split.

    Data that the weights were not trained on is all held out. `always_trained` picks, from the held-out names, those
    that training cannot do without. `examples` is the size of the data, if that is not the number of names.
    """
    if not data.trained_on:
        return list(range(len(names)))
    held_out = held_out_names(names, data) if (examples or len(names)) >= _FEWEST_TO_DIVIDE else set()
    held_out -= always_trained(held_out) if always_trained else set()
    return in_split(names, held_out, data, "train" if split == data.train_split else split)


def stored_split(split: str, exists: Callable[[str], object], train_split: str) -> str | None:
    """Returns the name under which the data has a split. A held-out one that it lacks is replaced by another."""
    stand_ins = [name for name in HELD_OUT_SPLITS if name != train_split] if split in HELD_OUT_SPLITS else []
    found = next(filter(exists, (split, *stand_ins * (split != train_split))), None)
    if found not in (split, None):
        log.info("The data has no %r split, so its %r split is used.", split, found)
    return found


def needs_holding_out(data: ConfigDict, split: str, exists: Callable[[str], object]) -> bool:
    """Whether `split` is a share of the training split, because the data has no other split to evaluate."""
    others = {data.split, *HELD_OUT_SPLITS} - {data.train_split, WHOLE}
    return split in (data.train_split, WHOLE, *HELD_OUT_SPLITS) and not any(map(exists, others))
