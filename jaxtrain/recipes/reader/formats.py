"""Reads a file of questions: SQuAD's JSON, or R2-D2's JSON lines with their passage store."""

import re
from collections.abc import Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.data.text import read_json, read_json_lines
from jaxtrain.errors import UsageError
from jaxtrain.recipes.reader.passage_store import PassageStore
from jaxtrain.recipes.reader.questions import Corpus, Passage, Question

_SNIFFED_BYTES = 4096  # Both formats occur as `.json`, so the keys near a file's start tell them apart.
_JSON_LINES_KEY = re.compile(b'"question"|"predicted_indices"')
_STORE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_SQLITE_INTEGER_LIMIT = 2**63


def is_question_file(path: Path) -> bool:
    """Returns whether a `.json` or `.jsonl` file lists questions, rather than predictions or anything else."""
    return path.suffix == ".jsonl" or bool(_JSON_LINES_KEY.search(_read_start(path))) or _is_squad(path)


def _is_squad(path: Path) -> bool:
    return path.suffix != ".jsonl" and b'"paragraphs"' in _read_start(path)


def _read_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SNIFFED_BYTES)


def read_corpus(data: ConfigDict, path: Path) -> Corpus:
    """Reads a file of either format, and refuses one in which two questions have the same id."""
    if not path.is_file():
        raise UsageError(f"There is no file of questions {path}.")
    corpus = _read_squad(data, path) if _is_squad(path) else _read_json_lines(data, path)
    by_id: dict[str, Question] = {}
    for question in corpus.questions:
        if question.id in by_id:
            raise UsageError(f"{question.where}: {by_id[question.id].where} has the id {question.id!r} too.")
        by_id[question.id] = question
    return corpus


def _parse_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value.encode().decode()  # This refuses a lone surrogate, on which the tokenizer would fail.


def _read_squad(data: ConfigDict, path: Path) -> Corpus:
    """Reads SQuAD's JSON. A question's passages are its own paragraph, followed by the others of its article."""
    content = read_json(path)
    passages: list[Passage] = []
    questions = []
    where = str(path)
    try:
        for article_index, article in enumerate(content["data"]):
            first_id = len(passages)
            end_id = first_id + len(article["paragraphs"])
            for passage_id, paragraph in enumerate(article["paragraphs"], start=first_id):
                where = f"{path}, data[{article_index}].paragraphs[{passage_id - first_id}]"
                title = _parse_text(article.get("title", "")).replace("_", " ")
                passages.append(Passage(passage_id, title, _parse_text(paragraph["context"])))
                article_ids = chain(range(passage_id, end_id), range(first_id, passage_id))
                retrieved = list(islice(article_ids, data.passages))
                topic = (title or passages[first_id].text) if data.split_version > 1 else str(article_index)
                for index, entry in enumerate(paragraph["qas"]):
                    answers = [_parse_text(answer["text"]) for answer in entry.get("answers", [])]
                    question = Question(
                        where=f"{where}.qas[{index}]",
                        id=str(entry["id"]),
                        text=_parse_text(entry["question"]),
                        answers=answers,
                        gold=passage_id,
                        retrieved=retrieved,
                        topic=topic,
                    )
                    questions.append(question)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{where} is not in SQuAD's format ({error!r}).") from error
    return Corpus(questions, passages.__getitem__, "squad")


def _read_json_lines(data: ConfigDict, path: Path) -> Corpus:
    """Reads R2-D2's questions with their retrieved passage ids, and checks that the store has every passage."""
    questions = []
    for index, (where, entry) in enumerate(read_json_lines(path)):
        try:
            questions.append(_parse_line(data, entry, index, where))
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{where} needs a question and a list of predicted_indices ({error!r}).") from error
    store = PassageStore(_find_store(data, path))
    for question in questions:
        if missing_ids := store.missing_ids(question.passage_ids(data.passages + 1, training=True)):
            raise UsageError(f"{question.where}: {store.path} has no passage with the id {missing_ids[0]}.")
    return Corpus(questions, store.get_passage, "r2d2")


def _parse_line(data: ConfigDict, entry: Mapping[str, Any], index: int, where: str) -> Question:
    gold_id = -1 if entry.get("gt_index") is None else _parse_passage_id(entry["gt_index"])
    raw_answers = entry.get(data.answers_key) or []
    if not isinstance(raw_answers, list):
        raw_answers = [raw_answers]
    answers = [_parse_text(answer) for answer in raw_answers]
    if not isinstance(entry["predicted_indices"], list):
        raise TypeError("predicted_indices is not a list")
    unique_ids = dict.fromkeys(_parse_passage_id(value) for value in entry["predicted_indices"])
    text = _parse_text(entry["question"])
    return Question(
        where=where,
        id=str(entry.get("id", index)),
        text=text,
        answers=answers,
        gold=gold_id if gold_id >= 0 else None,
        retrieved=list(unique_ids)[: data.passages],
        topic=text if data.split_version > 1 else str(index),
    )


def _parse_passage_id(value: Any) -> int:
    passage_id = int(str(value))  # Going through text accepts "12", and refuses 1.5 and True.
    if abs(passage_id) >= _SQLITE_INTEGER_LIMIT:
        raise ValueError(f"{passage_id} is too large")
    return passage_id


def _find_store(data: ConfigDict, question_file: Path) -> Path:
    """Returns `data.store`, or else the only database beside the questions or in `data.root`."""
    if data.store:
        return Path(data.store).expanduser()
    folders = [question_file.parent]
    if data.root:
        folders.append(Path(data.root).expanduser())
    for folder in folders:
        databases = [path for path in folder.glob("[!.]*") if path.suffix in _STORE_SUFFIXES]
        if len(databases) == 1:
            return databases[0]
    raise UsageError(f"{question_file} needs its passages. Set data.store, or put one .db file beside it.")
