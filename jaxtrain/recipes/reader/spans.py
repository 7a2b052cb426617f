"""Where a question's answers are among its passages' tokens. A span is its first token and its last."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

Span = tuple[int, int]
Tokens = Sequence[int | str]


def occurrences(passage: Tokens, answer: Tokens) -> list[Span]:
    starts = (start for start, token in enumerate(passage) if answer and token == answer[0])
    return [(start, start + len(answer) - 1) for start in starts if passage[start : start + len(answer)] == answer]


def nearest(passage: Tokens, answer: Tokens) -> tuple[Fraction, int, Span] | None:
    """The span with the best F1, then the shortest, then the first: its negative F1, its length, and itself."""
    wanted, ranked = Counter(answer), []
    shared_places = [place for place, token in enumerate(passage) if token in wanted]
    for first, start in enumerate(shared_places):
        left, shared = wanted.copy(), 0
        for end in shared_places[first:]:
            if (length := end - start + 1) > len(answer) * (len(answer) + 1):  # One shared token alone is then better.
                break
            if left[passage[end]]:
                left[passage[end]], shared = left[passage[end]] - 1, shared + 1
                ranked.append((Fraction(-2 * shared, length + len(answer)), length, (start, end)))
    return min(ranked, default=None)


def answer_spans(passages: Sequence[Tokens], answers: Sequence[Tokens], gold: int | None) -> list[list[Span]]:
    """For each passage. `gold` is the place of the one that is known to hold an answer, if only in other words."""
    spans = [{span for answer in answers for span in occurrences(passage, answer)} for passage in passages]
    if gold is not None:
        near = (nearest(passages[gold], answer) for answer in answers if not occurrences(passages[gold], answer))
        spans[gold] |= {found[2] for found in near if found}
    elif not any(spans):
        each = ((nearest(passage, answer), place) for place, passage in enumerate(passages) for answer in answers)
        if best := min(((*found[:2], place, found[2]) for found, place in each if found), default=None):
            spans[best[2]].add(best[3])
    return list(map(sorted, spans))
