"""Exact match and F1 of answers, as SQuAD 1.1 defines them."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

NORMALISATIONS = ("squad", "r2d2")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words(text: str, normalisation: str) -> list[str]:
    """In lower case, without ASCII punctuation and articles. R2-D2 first takes accents apart from their letters."""
    text = unicodedata.normalize("NFD", text) if normalisation == "r2d2" else text
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _f1(ours: list[str], theirs: list[str]) -> float:
    return 2 * (Counter(ours) & Counter(theirs)).total() / max(len(ours) + len(theirs), 1)


def answer_scores(prediction: str, answers: Sequence[str], normalisation: str) -> dict[str, float]:
    """Against the answer that suits it best."""
    ours, theirs = words(prediction, normalisation), [words(answer, normalisation) for answer in answers]
    return {"exact_match": float(ours in theirs), "F1": max((_f1(ours, own) for own in theirs), default=0)}
