"""A question with each of its passages, as the network's rows."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.ragged import bucket, filled
from jaxtrain.errors import UsageError
from jaxtrain.recipes.reader.corpus import Corpus, Passage, Question
from jaxtrain.recipes.reader.pretrained import architecture, unpacked_tokenizer
from jaxtrain.recipes.reader.spans import Span, answer_spans

_LEAST_SPANS = 32


class Row(NamedTuple):
    passage: Passage
    ids: list[int]  # The passage's tokens follow the first.
    first_part: int  # How many of them have the token type 0.
    offsets: list[Span]  # Of each of the passage's tokens: its first character, and the one after its last.
    spans: list[Span]
    gold: bool = False

    def characters(self, start: int, end: int) -> Span:
        """Of a span, without the white space at its ends."""
        first, past = self.offsets[start][0], self.offsets[end][1]
        first = past - len(self.passage.text[first:past].lstrip())
        return first, first + len(self.passage.text[first:past].rstrip())

    def text(self, start: int, end: int) -> str:
        return self.passage.text[slice(*self.characters(start, end))]


NO_ROW = Row(Passage(-1, "", ""), [], 0, [], [])


def truncated(parts: Sequence[list[int]], room: int) -> list[list[int]]:
    """Cuts each in turn, but not below an equal share, until all fit."""
    excess, share, kept = sum(map(len, parts)) - room, room // len(parts), []
    for part in parts:
        cut = max(min(excess, len(part) - share), 0)
        kept.append(part[: len(part) - cut])
        excess -= cut
    return kept


class Encoder:
    """A row is the tokenizer's pair of the passage, and of the question, a separator and the title."""

    def __init__(self, config: ConfigDict):
        self._data, self._tokenizer, shape = (
            config.data,
            unpacked_tokenizer(config.model.tokenizer),
            architecture(config.model),
        )
        self._limit = min(config.data.max_length, shape.positions - shape.first_position)
        pair = self._tokenizer.encode("a", "a")
        parts = [place for place, special in enumerate(pair.special_tokens_mask) if not special]
        if len(parts) != 2 or (parts[0], parts[1]) != (1, len(pair.ids) - 2):
            raise UsageError(
                f"The tokenizer must put one special token at either end of a pair, not as in {pair.tokens}."
            )
        self._start, self._between, self._separator = pair.ids[:1], pair.ids[2:-2], pair.ids[-1:]
        self._unknown = self._tokenizer.token_to_id(getattr(self._tokenizer.model, "unk_token", None) or "")

    def _tokens(self, text: str) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _for_matching(self, text: str, tokens: Any) -> list[int | str]:
        """Unknown words share one id, so they are told apart by their spelling."""
        each = zip(tokens.ids, tokens.offsets, strict=True)
        return [text[first:past].lower() if id == self._unknown else id for id, (first, past) in each]

    def rows(self, corpus: Corpus, question: Question, training: bool) -> list[Row]:
        """With a space before passages and answers, a word has the same tokens at their start as anywhere else."""
        asked, titled, rows, passages = self._tokens(question.text).ids, self._data.titles, [], []
        room, ids = self._limit - 2 - len(self._between) - titled, question.passage_ids(self._data.passages, training)
        for passage in map(corpus.passage, ids):
            tokens = self._tokens(text := f" {passage.text}")
            *title, own, words = truncated([*[self._tokens(passage.title).ids] * titled, tokens.ids, asked], room)
            second = [token for part in (words, *title) for token in part + self._separator]
            offsets = [(max(first - 1, 0), max(past - 1, 0)) for first, past in tokens.offsets[: len(own)]]
            rows.append(Row(passage, self._start + own + self._between + second, len(own) + 2, offsets, []))
            passages.append(self._for_matching(text, tokens)[: len(own)])
        gold = ids.index(question.gold) if question.gold in ids else None
        answers = [f" {answer.strip()}" for answer in question.answers if answer.strip()]
        spans = answer_spans(passages, [self._for_matching(x, self._tokens(x)) for x in answers], gold)
        return [row._replace(spans=spans[place], gold=place == gold) for place, row in enumerate(rows)]

    def shape_of(self, rows: Sequence[Row]) -> tuple[int, int]:
        """The room for tokens and for spans that holds each of them."""
        tokens = bucket(max(len(row.ids) for row in rows), self._data.least_length)
        return min(tokens, self._limit), bucket(max(len(row.spans) for row in rows), _LEAST_SPANS)


def as_arrays(row: Row, shape: tuple[int, int]) -> dict[str, Any]:
    """`ids` and `types` (S,), their `length`, the `passage_length`, and `spans` (N, 2) with their `span_count`."""
    arrays = {"ids": filled(np.array(row.ids, int), shape[0]), "types": np.arange(shape[0]) >= row.first_part}
    counts = {
        "length": len(row.ids),
        "passage_length": len(row.offsets),
        "span_count": len(row.spans),
        "gold": row.gold,
    }
    spans = filled(np.array(row.spans, int).reshape(-1, 2), shape[1])
    return {name: np.array(x, np.int32) for name, x in (arrays | counts | {"spans": spans}).items()}


def word_numbers(row: Row, size: int) -> np.ndarray:
    """(size,): which of the passage's space-separated words each token is in."""
    starts = [word.start() for word in re.finditer(r"\S+", row.passage.text)]
    return filled(np.searchsorted(starts, [past - 1 for _, past in row.offsets], "right").astype(np.int32), size)
