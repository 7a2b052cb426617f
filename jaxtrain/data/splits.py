"""Train and validation splits for data that has no validation split of its own.

A hash of an item's name decides its split. Adding data therefore never moves a training item into a held-out split.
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
# If the data lacks the held-out split that is asked for, the first of these that it has is used instead.
HELD_OUT_SPLITS = ("val", "valid", "validation", "dev", "test")
WHOLE = "all"
# These config keys, as far as a recipe has them, decide which items are held out.
SPLIT_RULE_KEYS = ("data.val_share", "data.test_share", "data.split_version")
_MIN_ITEMS_TO_SPLIT = 20  # With fewer images or recordings, the held-out part would be too small to score.


def _hash_to_unit_interval(name: str) -> float:
    digest = hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", name))).digest()
    return int.from_bytes(digest[:6]) / 2**48


def hold_out(names: Collection[str], *shares: float) -> list[set[str]]:
    """Returns one set of held-out names for each share. The remaining names are for training.

    Each share above 0 gets at least one name, as long as one is left for training.
    """
    hashes = {name: _hash_to_unit_interval(name) for name in names}
    ordered = sorted(hashes, key=hashes.__getitem__)
    parts = []
    start = 0
    for index, share in enumerate(shares):
        end = start
        if share:
            cumulative_share = sum(shares[: index + 1])
            end = max(start + 1, sum(value < cumulative_share for value in hashes.values()))
        end = max(start, min(end, len(ordered) - 1))
        parts.append(set(ordered[start:end]))
        start = end
    return parts


def held_out_names(names: Sequence[str], data: ConfigDict) -> set[str]:
    """Returns the names that `data.val_share` holds out."""
    if data.split_version > 1:
        return hold_out(names, data.val_share)[0]
    # Runs with data.split_version=1 were split by a fixed permutation, and must keep that split when they resume.
    count = min(math.ceil(data.val_share * len(names)), len(names) - 1)
    return {names[index] for index in np.random.default_rng(0).permutation(len(names))[:count]}


def split_indices(names: Sequence[str], held_out: Collection[str], data: ConfigDict, split: str) -> list[int]:
    """Returns the indices of the names in a split: `all`, a held-out one such as `val`, or else the training one."""
    wants_held_out = split in HELD_OUT_SPLITS
    indices = [index for index, name in enumerate(names) if split == WHOLE or (name in held_out) == wants_held_out]
    if not indices:
        raise NothingToScore(
            f"{data.root} has no data.split={split}, and data.val_share={data.val_share} holds out none of its "
            f"{len(names)} items. data.split=all scores what is trained on."
        )
    return indices


def holdout_split_indices(
    names: Sequence[str],
    data: ConfigDict,
    split: str,
    always_trained: Callable[[set[str]], set[str]] | None = None,
    examples: int = 0,
) -> list[int]:
    """Returns the indices of a split's names, for data that has only a training split.

    Data that the weights were not trained on is used whole. `always_trained` picks, from the held-out names, those
    that training cannot do without. `examples` is the size of the data, if that is not the number of names.
    """
    if not data.trained_on:
        return list(range(len(names)))
    size = examples or len(names)
    held_out = held_out_names(names, data) if size >= _MIN_ITEMS_TO_SPLIT else set()
    if always_trained:
        held_out -= always_trained(held_out)
    return split_indices(names, held_out, data, "train" if split == data.train_split else split)


def resolve_split_name(split: str, exists: Callable[[str], object], train_split: str) -> str | None:
    """Returns the name under which the data stores a split, or None. A missing held-out split falls back on another."""
    if exists(split):
        return split
    if split not in HELD_OUT_SPLITS or split == train_split:
        return None
    for fallback in HELD_OUT_SPLITS:
        if fallback != train_split and exists(fallback):
            log.info("The data has no %r split, so its %r split is used.", split, fallback)
            return fallback
    return None


def needs_holding_out(data: ConfigDict, split: str, exists: Callable[[str], object]) -> bool:
    """Returns whether `split` must be cut from the training split, because the data has no other split to evaluate."""
    evaluation_splits = {data.split, *HELD_OUT_SPLITS} - {data.train_split, WHOLE}
    return split in (data.train_split, WHOLE, *HELD_OUT_SPLITS) and not any(map(exists, evaluation_splits))
