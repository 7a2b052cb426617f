"""Tokenises a question with each of its passages. One such pair is a row of the network's batch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.ragged import pad_batch, round_up_to_bucket
from jaxtrain.errors import UsageError
from jaxtrain.recipes.reader.pretrained import parse_architecture, unpack_tokenizer
from jaxtrain.recipes.reader.questions import Corpus, Passage, Question
from jaxtrain.recipes.reader.spans import Span, answer_spans

_MIN_PADDED_SPANS = 32


@dataclass(frozen=True)
class RowSettings:
    """The keys of the config's `data` section that decide what a row holds."""

    passages: int
    titles: bool
    max_length: int
    least_length: int


class RowShape(NamedTuple):
    """The lengths to which a row's arrays are padded."""

    tokens: int
    spans: int


class Row(NamedTuple):
    """One passage with the question. Spans count the passage's tokens, which start at `ids[1]`."""

    passage: Passage
    ids: list[int]
    first_segment_length: int  # The number of tokens with token type 0.
    offsets: list[tuple[int, int]]  # The character range of each of the passage's tokens, with an exclusive end.
    spans: list[Span]  # The answers in this passage.
    gold: bool = False

    def character_range(self, first_token: int, last_token: int) -> tuple[int, int]:
        """Returns where a span lies in the passage's text, without the white space at its ends."""
        start = self.offsets[first_token][0]
        end = self.offsets[last_token][1]
        start = end - len(self.passage.text[start:end].lstrip())
        return start, start + len(self.passage.text[start:end].rstrip())

    def span_text(self, first_token: int, last_token: int) -> str:
        start, end = self.character_range(first_token, last_token)
        return self.passage.text[start:end]


PADDING_ROW = Row(Passage(-1, "", ""), ids=[], first_segment_length=0, offsets=[], spans=[])


def truncate_to_fit(parts: Sequence[list[int]], max_tokens: int) -> list[list[int]]:
    """Truncates the parts in order until together they fit. No part is cut below an equal share of `max_tokens`."""
    excess = sum(len(part) for part in parts) - max_tokens
    equal_share = max_tokens // len(parts)
    truncated = []
    for part in parts:
        removed = max(min(excess, len(part) - equal_share), 0)
        truncated.append(part[: len(part) - removed])
        excess -= removed
    return truncated


class RowEncoder:
    """The builder of rows: `[CLS] passage [SEP] question [SEP] title [SEP]`, in the tokenizer's own special tokens."""

    def __init__(self, config: ConfigDict):
        self._settings = settings_from(RowSettings, config.data)
        self._tokenizer = unpack_tokenizer(config.model.tokenizer)
        architecture = parse_architecture(config.model.architecture)
        self._max_length = min(self._settings.max_length, architecture.positions - architecture.first_position)

        # Encoding a dummy pair reveals the special tokens. RoBERTa, for one, has two between the segments.
        pair = self._tokenizer.encode("a", "a")
        text_positions = [position for position, is_special in enumerate(pair.special_tokens_mask) if not is_special]
        if text_positions != [1, len(pair.ids) - 2]:
            raise UsageError(
                f"The tokenizer must put one special token at either end of a pair, not as in {pair.tokens}."
            )
        self._start_ids = pair.ids[:1]
        self._between_ids = pair.ids[2:-2]
        self._separator_ids = pair.ids[-1:]
        self._unknown_id = self._tokenizer.token_to_id(getattr(self._tokenizer.model, "unk_token", None) or "")

    def encode_question(self, corpus: Corpus, question: Question, training: bool) -> list[Row]:
        """Returns a row for each of the question's passages, with the spans of the answers in it."""
        question_ids = self._tokenise(question.text).ids
        passage_ids = question.passage_ids(self._settings.passages, training)
        rows = []
        passage_tokens = []
        for passage_id in passage_ids:
            row, tokens = self._encode_passage(corpus.get_passage(passage_id), question_ids)
            rows.append(row)
            passage_tokens.append(tokens)

        # Like passages, answers get a leading space, so that their first word has the same tokens as inside a text.
        answers = [f" {answer.strip()}" for answer in question.answers if answer.strip()]
        answer_tokens = [self._tokens_for_matching(answer, self._tokenise(answer)) for answer in answers]
        gold_index = passage_ids.index(question.gold) if question.gold in passage_ids else None
        spans = answer_spans(passage_tokens, answer_tokens, gold_index)
        return [row._replace(spans=spans[index], gold=index == gold_index) for index, row in enumerate(rows)]

    def padded_shape(self, rows: Sequence[Row]) -> RowShape:
        """Returns the smallest bucketed shape that holds each of the rows."""
        tokens = round_up_to_bucket(max(len(row.ids) for row in rows), self._settings.least_length)
        spans = round_up_to_bucket(max(len(row.spans) for row in rows), _MIN_PADDED_SPANS)
        return RowShape(min(tokens, self._max_length), spans)

    def _encode_passage(self, passage: Passage, question_ids: list[int]) -> tuple[Row, list[int | str]]:
        """Returns the passage's row without spans, and the tokens in which to look for answers."""
        text = f" {passage.text}"
        encoding = self._tokenise(text)
        special_count = len(self._start_ids + self._between_ids + self._separator_ids)
        if self._settings.titles:
            parts = [self._tokenise(passage.title).ids, encoding.ids, question_ids]
            title_ids, text_ids, question_ids = truncate_to_fit(parts, self._max_length - special_count - 1)
            second_segment = question_ids + self._separator_ids + title_ids + self._separator_ids
        else:
            text_ids, question_ids = truncate_to_fit([encoding.ids, question_ids], self._max_length - special_count)
            second_segment = question_ids + self._separator_ids
        ids = self._start_ids + text_ids + self._between_ids + second_segment
        # The offsets must not count the leading space.
        offsets = [(max(start - 1, 0), max(end - 1, 0)) for start, end in encoding.offsets[: len(text_ids)]]
        row = Row(passage, ids, first_segment_length=len(text_ids) + 2, offsets=offsets, spans=[])
        return row, self._tokens_for_matching(text, encoding)[: len(text_ids)]

    def _tokenise(self, text: str) -> Any:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _tokens_for_matching(self, text: str, encoding: Any) -> list[int | str]:
        """Returns the token ids, with each unknown word's spelling in place of the id that they all share."""
        return [
            text[start:end].lower() if token_id == self._unknown_id else token_id
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        ]


def row_arrays(row: Row, shape: RowShape) -> dict[str, np.ndarray]:
    """Returns a row as padded int32 arrays: `ids` and `types` (tokens,), `spans` (spans, 2), and scalars."""
    values = {
        "ids": pad_batch(np.array(row.ids, int), shape.tokens),
        "types": np.arange(shape.tokens) >= row.first_segment_length,
        "length": len(row.ids),
        "passage_length": len(row.offsets),
        "span_count": len(row.spans),
        "gold": row.gold,
        "spans": pad_batch(np.array(row.spans, int).reshape(-1, 2), shape.spans),
    }
    return {name: np.array(value, np.int32) for name, value in values.items()}


def word_indices(row: Row, size: int) -> np.ndarray:
    """Returns, padded to (size,), the number of the space-separated word that each of the passage's tokens is in."""
    word_starts = [word.start() for word in re.finditer(r"\S+", row.passage.text)]
    last_characters = [end - 1 for _, end in row.offsets]
    return pad_batch(np.searchsorted(word_starts, last_characters, "right").astype(np.int32), size)
