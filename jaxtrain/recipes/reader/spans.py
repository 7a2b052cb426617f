"""Locates a question's answers among the tokens of its passages, by exact match or else by the best token F1."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

Span = tuple[int, int]  # The first token and the last, inclusive.
Tokens = Sequence[int | str]


class SoftMatch(NamedTuple):
    """A span that shares tokens with an answer. The smallest match is the best: by F1, then length, then position."""

    negative_f1: Fraction
    length: int
    span: Span


def exact_matches(passage: Tokens, answer: Tokens) -> list[Span]:
    if not answer:
        return []
    starts = (start for start, token in enumerate(passage) if token == answer[0])
    return [(start, start + len(answer) - 1) for start in starts if passage[start : start + len(answer)] == answer]


def best_soft_match(passage: Tokens, answer: Tokens) -> SoftMatch | None:
    """Returns the span that is most like the answer, or None if the passage has none of its tokens."""
    answer_counts = Counter(answer)
    max_length = len(answer) * (len(answer) + 1)  # Any longer span has a lower F1 than one shared token alone.
    # The best span starts and ends on a token of the answer.
    positions = [position for position, token in enumerate(passage) if token in answer_counts]
    matches = []
    for index, start in enumerate(positions):
        unmatched = answer_counts.copy()
        overlap = 0
        for end in positions[index:]:
            length = end - start + 1
            if length > max_length:
                break
            if unmatched[passage[end]]:
                unmatched[passage[end]] -= 1
                overlap += 1
                matches.append(SoftMatch(Fraction(-2 * overlap, length + len(answer)), length, (start, end)))
    return min(matches, default=None)


def answer_spans(passages: Sequence[Tokens], answers: Sequence[Tokens], gold_index: int | None) -> list[list[Span]]:
    """Returns the sorted spans of the answers in each passage.

    Every exact match counts. The gold passage also gets the best soft match of each answer that it lacks. With neither
    a gold passage nor any exact match, the best soft match over all passages is the only span.
    """
    spans = [{span for answer in answers for span in exact_matches(passage, answer)} for passage in passages]
    if gold_index is not None:
        spans[gold_index] |= _soft_spans_of_missing_answers(passages[gold_index], answers)
    elif not any(spans) and (best := _best_soft_span(passages, answers)):
        passage_index, span = best
        spans[passage_index].add(span)
    return [sorted(passage_spans) for passage_spans in spans]


def _soft_spans_of_missing_answers(passage: Tokens, answers: Sequence[Tokens]) -> set[Span]:
    matches = (best_soft_match(passage, answer) for answer in answers if not exact_matches(passage, answer))
    return {match.span for match in matches if match}


def _best_soft_span(passages: Sequence[Tokens], answers: Sequence[Tokens]) -> tuple[int, Span] | None:
    """Returns the index of the passage with the best soft match, and its span. Ties go to the earlier passage."""
    candidates = []
    for passage_index, passage in enumerate(passages):
        for answer in answers:
            if match := best_soft_match(passage, answer):
                candidates.append((match.negative_f1, match.length, passage_index, match.span))
    if not candidates:
        return None
    _, _, passage_index, span = min(candidates)
    return passage_index, span
