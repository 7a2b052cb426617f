"""Checking that each object keeps its id, or its colour, from one mask of a video to the next."""

import logging
from collections.abc import Iterable

import cv2
import numpy as np

from jaxtrain.data.masks import VOID, object_ids
from jaxtrain.errors import UsageError, join_first_few

log = logging.getLogger(__name__)
_SAME_PLACE, _OTHER_PLACE = 0.5, 0.1  # The least and the most IoU.
_ADVICE = "Give each object one id or colour throughout the video."


def first_appearances(masks: Iterable[tuple[int, object, np.ndarray]]) -> dict[int, int]:
    """Returns the time at which each id first occurs, from the time, the file and the labels of each mask, in order.

    It refuses masks in most of which a new id replaces an old one, and names those in which two ids may be confused.
    """
    first_times: dict[int, int] = {}
    renamed, suspect = [], []
    previous: tuple[int, np.ndarray, list[int]] | None = None
    steps = 0
    for time, file, labels in masks:
        if not (ids := object_ids(labels)):
            continue
        if previous:
            steps += 1
            previous_time, previous_labels, previous_ids = previous
            has_moved_id = _has_moved_id(previous_labels, labels)
            replaces_an_id = set(previous_ids) - set(ids) and ids - first_times.keys()
            if replaces_an_id and (has_moved_id or time == previous_time + 1):
                renamed.append(str(file))
            if has_moved_id:
                suspect.append(str(file))
        first_times |= {label: time for label in ids if label not in first_times}
        previous = time, labels, ids
    if len(renamed) > max(1, steps / 2):
        raise UsageError(
            f"The objects' colours or ids do not persist: new ones replace the old in {join_first_few(renamed, 3)}. "
            + _ADVICE
        )
    if suspect:
        log.warning(
            "Suspect masks: objects seem to swap or change their ids in %s. %s", join_first_few(suspect), _ADVICE
        )
    return first_times


def _has_moved_id(before: np.ndarray, after: np.ndarray) -> bool:
    """Returns whether the place of some object is taken by another id, while its own id has left it."""
    pixels = cv2.calcHist([before, after], [0, 1], None, [256, 256], [0, 256, 0, 256])
    unions = pixels.sum(0) + pixels.sum(1)[:, None] - pixels
    overlaps = (pixels / unions.clip(1))[1:VOID, 1:VOID]
    return bool(((overlaps.max(1) > _SAME_PLACE) & (overlaps.diagonal() < _OTHER_PLACE)).any())
