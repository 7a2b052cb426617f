"""Questions, their passages, and a corpus of both."""

from collections.abc import Callable
from typing import NamedTuple


class Passage(NamedTuple):
    id: int | str
    title: str
    text: str


class Question(NamedTuple):
    where: str  # The file and the place in it, for error messages.
    id: str
    text: str
    answers: list[str]
    gold: int | None  # The id of the passage that is known to hold the answer.
    retrieved: list[int]  # The ids of the retrieved passages, best first.
    topic: str = ""  # The questions of one topic are never divided between training and validation.

    def passage_ids(self, count: int, training: bool) -> list[int]:
        """Returns the ids of at most `count` passages to read. In training, the gold passage is put first."""
        gold = [self.gold] if training and self.gold is not None else []
        return list(dict.fromkeys(gold + self.retrieved))[:count]


class Corpus(NamedTuple):
    questions: list[Question]
    get_passage: Callable[[int], Passage]
    normalisation: str  # How this format's benchmark normalises answers before it compares them.
