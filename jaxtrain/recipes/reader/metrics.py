"""Exact match and F1 of answers, as SQuAD 1.1 defines them."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

NORMALISATIONS = ("squad", "r2d2")
_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _normalised_words(text: str, normalisation: str) -> list[str]:
    """Returns the lower-case words without ASCII punctuation and articles. R2-D2 first decomposes accented letters."""
    if normalisation == "r2d2":
        text = unicodedata.normalize("NFD", text)
    return _ARTICLES.sub(" ", text.lower().translate(_REMOVE_PUNCTUATION)).split()


def _word_f1(predicted: list[str], reference: list[str]) -> float:
    overlap = (Counter(predicted) & Counter(reference)).total()
    return 2 * overlap / max(len(predicted) + len(reference), 1)


def answer_scores(prediction: str, answers: Sequence[str], normalisation: str) -> dict[str, float]:
    """Returns a prediction's `exact_match` and `F1`, each the maximum over the reference answers."""
    predicted = _normalised_words(prediction, normalisation)
    references = [_normalised_words(answer, normalisation) for answer in answers]
    f1 = max((_word_f1(predicted, reference) for reference in references), default=0)
    return {"exact_match": float(predicted in references), "F1": f1}
