"""Finds the file that holds a split under `data.root`, and holds out `val` where there is only one file."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from jaxtrain.data.splits import WHOLE, hold_out
from jaxtrain.errors import NothingToScore, UsageError, join_first_few
from jaxtrain.recipes.reader.formats import is_question_file, read_corpus
from jaxtrain.recipes.reader.questions import Corpus

log = logging.getLogger(__name__)
_SPLIT_ALIASES = {"val": {"val", "dev", "valid", "validation"}}


def list_split(data: ConfigDict, split: str) -> Corpus:
    """Returns the questions of the file that is named after the split.

    Without a file for validation, the training file serves three splits: `data.val_share` of its topics are `val`, the
    rest are for training, and `all` is both. A run that never evaluates `val` trains on the whole file.
    """
    root = Path(data.root).expanduser()
    files = _list_question_files(root)
    divisible_files = _files_to_divide(files, data.train_split)
    is_part_of_file = bool(divisible_files) and split in (data.train_split, "val")
    candidates = divisible_files if is_part_of_file else _files_named_after(files, split)
    if not candidates and split == WHOLE:
        candidates = divisible_files or _files_named_after(files, "val")
    if not candidates:
        raise NothingToScore(f"{root} has no file of questions with {split!r} in its name, ending in .jsonl or .json.")
    if len(candidates) > 1:
        raise UsageError(
            f"{join_first_few(map(str, candidates))} could each be the split {split!r}. Name one by its stem."
        )

    [path] = candidates
    uses_val = "val" in (split, data.split, *data.more_splits)
    if is_part_of_file and split != WHOLE and uses_val:
        corpus = _read_part(data, path, split)
    else:
        corpus = read_corpus(data, path)
    if not corpus.questions:
        raise NothingToScore(f"The split {split!r} of {root} has no questions.")
    return corpus


def _list_question_files(root: Path) -> list[Path]:
    if not root.exists():
        raise UsageError(f"There is no file or folder {root}.")
    if root.is_file():
        return [root]
    json_files = sorted(path for path in root.glob("[!.]*.json*") if path.suffix in (".json", ".jsonl"))
    return [path for path in json_files if is_question_file(path)]


def _files_named_after(files: Sequence[Path], split: str) -> list[Path]:
    """Returns the files whose stem is the split's name, or else an alias of it, or else has either as a word."""
    names = _SPLIT_ALIASES.get(split, {split})
    by_name = [path for path in files if path.stem == split]
    by_alias = [path for path in files if path.stem in names]
    by_word = [path for path in files if names.intersection(re.split("[^a-z]", path.stem.lower()))]
    return by_name or by_alias or by_word


def _files_to_divide(files: list[Path], train_split: str) -> list[Path]:
    """Returns the training files, or the only file, if `val` has to be held out of it. Otherwise the list is empty."""
    train_files = _files_named_after(files, train_split)
    val_files = _files_named_after(files, "val")
    if val_files and val_files != train_files:
        return []
    if train_files:
        return train_files
    return files if len(files) == 1 else []


def _read_part(data: ConfigDict, path: Path, split: str) -> Corpus:
    """Reads a file's held-out topics if the split is `val`, and otherwise the rest."""
    corpus = read_corpus(data, path)
    topics = list(dict.fromkeys(question.topic for question in corpus.questions))
    if data.split_version > 1:
        [val_topics] = hold_out(topics, data.val_share)
    else:
        train_count = len(topics) - math.ceil(data.val_share * len(topics))
        val_topics = set(topics[train_count:])
    wants_val = split == "val"
    questions = [question for question in corpus.questions if (question.topic in val_topics) == wants_val]
    log.info(
        "By data.val_share, %r is %d of the %d questions in %s.", split, len(questions), len(corpus.questions), path
    )
    return corpus._replace(questions=questions)
