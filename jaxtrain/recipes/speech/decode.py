"""CTC decoding of log-probabilities (T, classes), without a language model."""

from collections import defaultdict
from itertools import groupby
from math import inf

import numpy as np

# A prefix is a node in a tree: the index of its parent, and its last label. Extending one takes constant time, so a
# long recording is decoded no more slowly per frame than a short one.
_Prefix = tuple[int, int]
# A prefix's score is two log-probabilities: of its paths that end in a blank, and of those that end in its last label.
_Score = list[float]
_ENDS_IN_BLANK = 0
_ENDS_IN_LABEL = 1
_ROOT = 0


def greedy_search(log_probabilities: np.ndarray, blank: int) -> tuple[list[int], float]:
    """Returns the labels of the likeliest path, and that path's negative log-probability."""
    path = log_probabilities.argmax(1).tolist()
    labels = [label for label, _ in groupby(path) if label != blank]
    return labels, -float(log_probabilities.max(1).sum())


def beam_search(log_probabilities: np.ndarray, blank: int, width: int) -> tuple[list[int], float]:
    """Returns the likeliest labels by prefix beam search, and the negative log-probability of their surviving paths."""
    prefixes: list[_Prefix] = [(_ROOT, blank)]
    prefix_indices = {prefixes[_ROOT]: _ROOT}
    beam: dict[int, _Score] = {_ROOT: [0.0, -inf]}  # By the prefix's index, best first.
    for frame in log_probabilities.tolist():
        scores = _extend_beam(beam, prefixes, frame, blank)
        candidates = list(scores)
        totals = np.logaddexp.reduce(list(scores.values()), 1)
        beam = {}
        for position in np.argsort(-totals, kind="stable")[:width]:
            prefix = candidates[position]
            if prefix not in prefix_indices:
                prefix_indices[prefix] = len(prefixes)
                prefixes.append(prefix)
            beam[prefix_indices[prefix]] = scores[prefix]
    best_index, best_score = next(iter(beam.items()))
    return _spell_prefix(best_index, prefixes), -float(np.logaddexp.reduce(best_score))


def _extend_beam(
    beam: dict[int, _Score], prefixes: list[_Prefix], frame: list[float], blank: int
) -> dict[_Prefix, _Score]:
    """Returns the score of every prefix that the beam can reach with one more frame."""
    scores = defaultdict[_Prefix, _Score](lambda: [-inf, -inf])
    for index, (ends_in_blank, ends_in_label) in beam.items():
        prefix = prefixes[index]
        _, last_label = prefix
        total = np.logaddexp(ends_in_blank, ends_in_label)

        # A blank, or a repeat of the last label, leaves the prefix as it is.
        unchanged = scores[prefix]
        unchanged[_ENDS_IN_BLANK] = total + frame[blank]
        unchanged[_ENDS_IN_LABEL] = np.logaddexp(unchanged[_ENDS_IN_LABEL], ends_in_label + frame[last_label])

        for label, log_probability in enumerate(frame):
            if label == blank:
                continue
            # The same label is written twice only if a blank lies between the two.
            paths = log_probability + (ends_in_blank if label == last_label else total)
            extended = scores[index, label]
            if extended[_ENDS_IN_LABEL] != -inf:  # Most prefixes are new, and `logaddexp` is slow on scalars.
                paths = np.logaddexp(extended[_ENDS_IN_LABEL], paths)
            extended[_ENDS_IN_LABEL] = paths
    return scores


def _spell_prefix(index: int, prefixes: list[_Prefix]) -> list[int]:
    labels = []
    while index != _ROOT:
        index, label = prefixes[index]
        labels.append(label)
    return labels[::-1]
