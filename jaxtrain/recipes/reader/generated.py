"""Generated questions, each about one of several made-up animals."""

import zlib

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.recipes.reader.corpus import Corpus, Passage, Question

_ANIMALS = ("ant", "bear", "crow", "deer", "eel", "fox")
_COLOURS = ("red", "green", "blue", "white", "black", "yellow")
# A statement, the question that it answers, and what may follow a colour in it.
_FACTS = (
    ("The {} lives in a {}.", "Where does the {} live?", ("house", "cave", "tower", "tree")),
    ("The {} eats a {}.", "What does the {} eat?", ("apple", "berry", "root", "leaf")),
    ("The {} wears a {}.", "What does the {} wear?", ("hat", "coat", "scarf", "boot")),
)


def list_split(data: ConfigDict, split: str) -> Corpus:
    """Each name of a split gives other questions."""
    passages, questions = list[Passage](), []
    for number in range(data.generated.train if split == data.train_split else data.generated.test):
        rng, count = np.random.default_rng([zlib.crc32(split.encode()), number]), min(data.passages, len(_ANIMALS))
        asked, fact, first = rng.integers(count), rng.integers(len(_FACTS)), len(passages)
        for place, animal in enumerate(rng.choice(_ANIMALS, count, replace=False).tolist()):
            things = [f"{rng.choice(_COLOURS)} {rng.choice(choices)}" for _, _, choices in _FACTS]
            statements = [_FACTS[own][0].format(animal, things[own]) for own in rng.permutation(len(_FACTS))]
            passages.append(Passage(first + place, animal, " ".join(statements)))
            if place == asked:
                own = f"{split}{number}", f"{split}{number}", _FACTS[fact][1].format(animal)
                questions.append(Question(*own, [things[fact]], first + place, list(range(first, first + count))))
    return Corpus(questions, passages.__getitem__, "squad")
