"""Edit distances and error rates, over characters, labels or words."""

from collections.abc import Sequence

from jaxtrain.recipes.speech.audio import import_speech_extra


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    levenshtein = import_speech_extra("rapidfuzz.distance.Levenshtein")
    return levenshtein.distance(list(reference), list(hypothesis))


def error_rate(references: Sequence[Sequence[str]], hypotheses: Sequence[Sequence[str]]) -> float:
    """Returns the total edit distance divided by the total length of the references."""
    edits = sum(map(edit_distance, references, hypotheses))
    return edits / max(sum(map(len, references)), 1)
