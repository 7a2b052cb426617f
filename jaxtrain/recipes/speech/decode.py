"""From each frame's log-probabilities (T, classes) to labels, with no language model."""

from collections import defaultdict
from itertools import groupby
from math import inf

import numpy as np


def greedy(log_probabilities: np.ndarray, blank: int) -> tuple[list[int], float]:
    """The likeliest path's labels, and its negative log-probability."""
    path = log_probabilities.argmax(1).tolist()
    return [label for label, _ in groupby(path) if label != blank], -float(log_probabilities.max(1).sum())


def beam_search(log_probabilities: np.ndarray, blank: int, width: int) -> tuple[list[int], float]:
    """The likeliest labels over all their paths that stayed in the beam, and their negative log-probability.

    A prefix is its number in a tree, so that a long recording takes no more time for each frame than a short one.
    """
    parents, numbers = [(0, blank)], {(0, blank): 0}
    beam = {0: [0.0, -inf]}  # Of a prefix's paths that end in a blank, and in its last label.
    for frame in log_probabilities.tolist():
        longer = defaultdict[tuple[int, int], list[float]](lambda: [-inf, -inf])  # By parent and last label.
        for prefix, (in_blank, in_label) in beam.items():
            either, same = np.logaddexp(in_blank, in_label), longer[parents[prefix]]
            same[:] = either + frame[blank], np.logaddexp(same[1], in_label + frame[last := parents[prefix][1]])
            for label, own in enumerate(frame):
                if label != blank:
                    child = longer[prefix, label]
                    more = own + (in_blank if label == last else either)
                    child[1] = more if child[1] == -inf else np.logaddexp(child[1], more)
        keys, totals = list(longer), np.logaddexp.reduce(list(longer.values()), 1)
        best = [keys[place] for place in np.argsort(-totals, kind="stable")[:width]]
        for key in best:
            if numbers.setdefault(key, len(parents)) == len(parents):
                parents.append(key)
        beam = {numbers[key]: longer[key] for key in best}
    (prefix, ends), labels = next(iter(beam.items())), []
    while prefix:
        prefix, label = parents[prefix]
        labels.append(label)
    return labels[::-1], -float(np.logaddexp.reduce(ends))
