"""Synthetic questions for the quick start. Each passage describes one animal, and the question asks about one."""

import zlib
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.recipes.reader.questions import Corpus, Passage, Question


class _Fact(NamedTuple):
    statement: str  # A template for an animal and an answer.
    question: str  # A template for an animal.
    nouns: tuple[str, ...]  # An answer is a colour and one of these.


_ANIMALS = ("ant", "bear", "crow", "deer", "eel", "fox")
_COLOURS = ("red", "green", "blue", "white", "black", "yellow")
_FACTS = (
    _Fact("The {} lives in a {}.", "Where does the {} live?", ("house", "cave", "tower", "tree")),
    _Fact("The {} eats a {}.", "What does the {} eat?", ("apple", "berry", "root", "leaf")),
    _Fact("The {} wears a {}.", "What does the {} wear?", ("hat", "coat", "scarf", "boot")),
)


def generate_split(data: ConfigDict, split: str) -> Corpus:
    """Generates a split. Its name is part of the seed, so each split has different questions."""
    question_count = data.generated.train if split == data.train_split else data.generated.test
    passage_count = min(data.passages, len(_ANIMALS))
    passages: list[Passage] = []
    questions = []
    for index in range(question_count):
        rng = np.random.default_rng([zlib.crc32(split.encode()), index])
        passage_ids = list(range(len(passages), len(passages) + passage_count))
        gold_id = passage_ids[rng.integers(passage_count)]
        asked_fact = rng.integers(len(_FACTS))
        animals = rng.choice(_ANIMALS, passage_count, replace=False).tolist()
        for passage_id, animal in zip(passage_ids, animals, strict=True):
            description, answers = _describe(animal, rng)
            passages.append(Passage(passage_id, animal, description))
            if passage_id == gold_id:
                name = f"{split}{index}"
                text = _FACTS[asked_fact].question.format(animal)
                questions.append(Question(name, name, text, [answers[asked_fact]], gold_id, passage_ids))
    return Corpus(questions, passages.__getitem__, "squad")


def _describe(animal: str, rng: np.random.Generator) -> tuple[str, list[str]]:
    """Returns a passage that states every fact in random order, and the answer to each of `_FACTS`."""
    answers = [f"{rng.choice(_COLOURS)} {rng.choice(fact.nouns)}" for fact in _FACTS]
    statements = [_FACTS[index].statement.format(animal, answers[index]) for index in rng.permutation(len(_FACTS))]
    return " ".join(statements), answers
