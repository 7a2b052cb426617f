"""Data association: giving each frame's detections the ids of the tracks that they continue."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from jaxtrain.recipes.track.objects import Objects


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the squared distances (N, M) between points (N, 2) and (M, 2)."""
    return ((first[:, None] - second) ** 2).sum(-1)


def _match_greedily(costs: np.ndarray) -> list[tuple[int, int]]:
    """Gives each row in turn its cheapest free column. An infinite cost forbids a pair."""
    costs = costs.copy()
    pairs = []
    for row, row_costs in enumerate(costs):
        if np.isfinite(row_costs).any():
            column = int(row_costs.argmin())
            pairs.append((row, column))
            costs[:, column] = np.inf
    return pairs


def _match_hungarian(costs: np.ndarray) -> list[tuple[int, int]]:
    """Returns as many pairs of a row and a column as possible, at the least cost. An infinite cost forbids a pair."""
    is_allowed = np.isfinite(costs)
    prohibitive_cost = costs[is_allowed].sum() + 1
    rows, columns = linear_sum_assignment(np.where(is_allowed, costs, prohibitive_cost))
    return [pair for pair in zip(rows, columns, strict=True) if is_allowed[pair]]


MATCHERS = {"greedy": _match_greedily, "hungarian": _match_hungarian}


class Tracker:
    """The tracks of one video.

    A track without a detection stays where it is and is not reported. It ends at its `max_age`-th miss in a row.
    """

    def __init__(self, new_threshold: float, matching: str = "greedy", max_age: int = 0):
        self._new_threshold = new_threshold
        self._match = MATCHERS[matching]
        self._max_age = max_age
        self._last_id = 0
        empty = np.zeros(0, int)
        self._tracks = Objects(box=np.zeros((0, 4)), point=np.zeros((0, 2)), label=empty, id=empty, age=empty)

    def step(self, detections: Objects, public_centres: np.ndarray | None = None) -> Objects:
        """Returns the detections that continue or start a track, with its `id`.

        Args:
          detections: the next frame's detections, by descending score.
          public_centres: the centres (N, 2) of the benchmark's detections. If given, tracks start only near them.
        """
        previous_points = detections["point"] + detections.get("tracking", 0)
        areas = detections.box_sizes.prod(1)
        pairs = self._match(self._costs(previous_points, areas, detections["label"]))
        matched, matched_tracks = np.array(pairs, int).reshape(-1, 2).T
        ids = np.zeros(detections.count, int)
        ids[matched] = self._tracks["id"][matched_tracks]

        is_unmatched = ids == 0
        if public_centres is None:
            starting = np.flatnonzero(is_unmatched)
        else:
            starting = _nearest_to_public(previous_points, areas, is_unmatched, public_centres)
        starting = starting[detections["score"][starting] > self._new_threshold]
        ids[starting] = self._last_id + 1 + np.arange(len(starting))
        self._last_id += len(starting)

        tracked = detections.with_columns(id=ids).select(np.concatenate([matched, starting]))
        self._update_tracks(tracked)
        return tracked

    def _costs(self, previous_points: np.ndarray, areas: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns the costs (detections, tracks), which are infinite across classes and beyond either box's size."""
        distances = _squared_distances(previous_points, self._tracks["point"])
        is_too_far = distances > np.minimum(areas[:, None], self._tracks.box_sizes.prod(1))
        is_other_class = labels[:, None] != self._tracks["label"]
        return np.where(is_too_far | is_other_class, np.inf, distances)

    def _update_tracks(self, tracked: Objects) -> None:
        is_missed = ~np.isin(self._tracks["id"], tracked["id"])
        inactive = self._tracks.select(is_missed & (self._tracks["age"] < self._max_age))
        inactive = inactive.with_columns(age=inactive["age"] + 1)
        active = tracked.with_columns(age=np.ones(tracked.count, int))
        self._tracks = Objects.concatenate([inactive, active])


def _nearest_to_public(
    points: np.ndarray, areas: np.ndarray, is_unmatched: np.ndarray, public_centres: np.ndarray
) -> np.ndarray:
    """Returns the unmatched detection nearest to each public one in turn, unless it is too far for its size."""
    if not is_unmatched.any():
        return np.zeros(0, int)
    distances = np.where(is_unmatched, _squared_distances(public_centres, points), np.inf)
    chosen = []
    for row in distances:
        nearest = row.argmin()
        if row[nearest] < areas[nearest]:
            chosen.append(nearest)
            distances[:, nearest] = np.inf
    return np.array(chosen, int)
