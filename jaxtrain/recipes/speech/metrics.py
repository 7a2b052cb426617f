"""Edit distances."""

from collections.abc import Sequence

from jaxtrain.recipes.speech.audio import speech_extra


def edits(truth: Sequence[str], heard: Sequence[str]) -> int:
    return speech_extra("rapidfuzz.distance.Levenshtein").distance(list(truth), list(heard))


def error_rate(truths: Sequence[Sequence[str]], heard: Sequence[Sequence[str]]) -> float:
    return sum(map(edits, truths, heard)) / max(sum(map(len, truths)), 1)
