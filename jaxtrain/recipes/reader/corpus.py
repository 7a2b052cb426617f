"""Questions and their passages: from R2-D2's JSON lines and SQLite store, or from SQuAD's JSON."""

import logging
import math
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxtrain.data.splits import WHOLE, hold_out
from jaxtrain.data.text import read_json, read_lines
from jaxtrain.errors import NothingToScore, UsageError, some

log = logging.getLogger(__name__)
_OWN_KEY = re.compile(b'"question"|"predicted_indices"')
_ALIASES = {"val": {"val", "dev", "valid", "validation"}}


class Passage(NamedTuple):
    id: int | str
    title: str
    text: str


class Question(NamedTuple):
    where: str  # For messages.
    id: str
    text: str
    answers: list[str]
    gold: int | None  # The passage that is known to hold the answer.
    retrieved: list[int]  # The best first.
    topic: str = ""  # The questions of one topic are never split between training and validation.

    def passage_ids(self, count: int, training: bool) -> list[int]:
        """Only training is told the gold passage."""
        gold = [self.gold] if training and self.gold is not None else []
        return list(dict.fromkeys(gold + self.retrieved))[:count]


class Corpus(NamedTuple):
    questions: list[Question]
    passage: Callable[[int], Passage]
    normalisation: str  # What its benchmark does to answers.


def _is_squad(path: Path) -> bool:
    """Both formats are found as .json. SQuAD's has this key near its start."""
    with path.open("rb") as file:
        return path.suffix != ".jsonl" and b'"paragraphs"' in file.read(4096)


def _question_files(root: Path) -> list[Path]:
    def lists_questions(path: Path) -> bool:
        with path.open("rb") as file:
            return path.suffix == ".jsonl" or bool(_OWN_KEY.search(file.read(4096))) or _is_squad(path)

    if not root.exists():
        raise UsageError(f"There is no file or folder {root}.")
    files = [root] if root.is_file() else sorted(x for x in root.glob("[!.]*.json*") if x.suffix in (".json", ".jsonl"))
    return files if root.is_file() else list(filter(lists_questions, files))


def _named(files: Sequence[Path], split: str) -> list[Path]:
    names = _ALIASES.get(split, {split})
    exact = [x for x in files if x.stem == split] or [x for x in files if x.stem in names]
    return exact or [x for x in files if names & {*re.split("[^a-z]", x.stem.lower())}]


def _cut(data: ConfigDict, path: Path, split: str) -> Corpus:
    corpus = read_file(data, path)
    topics = list(dict.fromkeys(question.topic for question in corpus.questions))
    if data.split_version > 1:
        [held_out] = hold_out(topics, data.val_share)
    else:
        held_out = set(topics[len(topics) - math.ceil(data.val_share * len(topics)) :])
    own = [x for x in corpus.questions if (x.topic in held_out) == (split == "val")]
    log.info("By data.val_share, %r is %d of the %d questions in %s.", split, len(own), len(corpus.questions), path)
    return corpus._replace(questions=own)


def list_split(data: ConfigDict, split: str) -> Corpus:
    """If one file is all there is, a share of its topics is `val`, the others are `train`, and both are `all`."""
    files = _question_files(root := Path(data.root).expanduser())
    training, held_out = _named(files, data.train_split), _named(files, "val")
    only: list[Path] = []
    if held_out in ([], training):
        only = training or (files if len(files) == 1 else [])
    shared = bool(only) and split in (data.train_split, "val")
    found = only if shared else _named(files, split)
    if not found and split == WHOLE:
        found = only or held_out
    if not found:
        raise NothingToScore(f"{root} has no file of questions with {split!r} in its name, ending in .jsonl or .json.")
    if len(found) > 1:
        raise UsageError(f"{some(map(str, found))} could each be the split {split!r}. Name one by its stem.")
    is_cut = shared and split != WHOLE and "val" in (split, data.split, *data.more_splits)
    corpus = _cut(data, found[0], split) if is_cut else read_file(data, found[0])
    if not corpus.questions:
        raise NothingToScore(f"The split {split!r} of {root} has no questions.")
    return corpus


def read_file(data: ConfigDict, path: Path) -> Corpus:
    if not path.is_file():
        raise UsageError(f"There is no file of questions {path}.")
    corpus = _read_squad(data, path) if _is_squad(path) else _read_retrieved(data, path)
    first: dict[str, Question] = {}
    for question in corpus.questions:
        if first.setdefault(question.id, question) is not question:
            raise UsageError(f"{question.where}: {first[question.id].where} has the id {question.id!r} too.")
    return corpus


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value.encode().decode()  # A lone surrogate would fail in the tokenizer.


def _read_squad(data: ConfigDict, path: Path) -> Corpus:
    """A question's passages are its own paragraph, and then the others of its article."""
    passages, questions, content, where = list[Passage](), [], read_json(path), str(path)
    try:
        for place, article in enumerate(content["data"]):
            ids = range(len(passages), len(passages) + len(article["paragraphs"]))
            for id, paragraph in zip(ids, article["paragraphs"], strict=True):
                where = f"{path}, data[{place}].paragraphs[{id - ids[0]}]"
                passages.append(
                    Passage(id, _text(article.get("title", "")).replace("_", " "), _text(paragraph["context"]))
                )
                retrieved = list(islice(chain(range(id, ids.stop), range(ids.start, id)), data.passages))
                first = passages[ids.start]
                topic = (first.title or first.text) if data.split_version > 1 else str(place)
                for number, entry in enumerate(paragraph["qas"]):
                    answers = [_text(answer["text"]) for answer in entry.get("answers", [])]
                    own = f"{where}.qas[{number}]", str(entry["id"]), _text(entry["question"])
                    questions.append(Question(*own, answers, id, retrieved, topic))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{where} is not as SQuAD has it ({error!r}).") from error
    return Corpus(questions, passages.__getitem__, "squad")


def _id(value: Any) -> int:
    if abs(id := int(str(value))) >= 2**63:
        raise ValueError(f"{id} is too large")
    return id


def _retrieved_questions(data: ConfigDict, path: Path) -> Iterator[Question]:
    for number, (where, entry) in enumerate(read_lines(path)):
        try:
            given, gold = (
                entry.get(data.answers_key) or [],
                _id(-1 if entry.get("gt_index") is None else entry["gt_index"]),
            )
            answers = list(map(_text, given if isinstance(given, list) else [given]))
            retrieved = list(dict.fromkeys(map(_id, _listed(entry, "predicted_indices"))))[: data.passages]
            own = where, str(entry.get("id", number)), _text(entry["question"])
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{where} needs a question and a list of predicted_indices ({error!r}).") from error
        topic = own[2] if data.split_version > 1 else str(number)
        yield Question(*own, answers, gold if gold >= 0 else None, retrieved, topic)


def _listed(entry: Mapping[str, Any], key: str) -> list:
    if not isinstance(entry[key], list):
        raise TypeError(f"{key} is not a list")
    return entry[key]


def _read_retrieved(data: ConfigDict, path: Path) -> Corpus:
    questions = list(_retrieved_questions(data, path))
    store = PassageStore(_store_file(data, path))
    for question in questions:
        if absent := store.lacking(question.passage_ids(data.passages + 1, training=True)):
            raise UsageError(f"{question.where}: {store.path} has no passage with the id {absent[0]}.")
    return Corpus(questions, store.passage, "r2d2")


def _store_file(data: ConfigDict, questions: Path) -> Path:
    if data.store:
        return Path(data.store).expanduser()
    for folder in (questions.parent, *([Path(data.root).expanduser()] if data.root else [])):
        if len(found := [x for x in folder.glob("[!.]*") if x.suffix in (".db", ".sqlite", ".sqlite3")]) == 1:
            return found[0]
    raise UsageError(f"{questions} needs its passages. Set data.store, or put one .db file beside it.")


class PassageStore:
    def __init__(self, path: Path):
        self.path = path
        try:
            self._connection = sqlite3.connect(
                f"{path.resolve().as_uri()}?mode=ro", uri=True, check_same_thread=False, cached_statements=0
            )
        except sqlite3.Error as error:
            raise UsageError(f"Cannot open the passage store {path}: {error}.") from error
        self._rows("raw_document_title, raw_paragraph_context", [])

    def lacking(self, ids: list[int]) -> list[int]:
        return sorted(set(ids) - {int(id) for [id] in self._rows("id", ids)})

    def passage(self, id: int) -> Passage:
        [(title, text), *_] = self._rows("raw_document_title, raw_paragraph_context", [id])
        return Passage(id, str(title or ""), str(text or ""))

    def _rows(self, columns: str, ids: list[int]) -> list[Any]:
        query = f"SELECT {columns} FROM paragraphs WHERE id IN ({','.join('?' * len(ids))})"
        try:
            return self._connection.execute(query, ids).fetchall()
        except sqlite3.Error as error:
            raise UsageError(f"Cannot read the table paragraphs of {self.path}: {error}.") from error
