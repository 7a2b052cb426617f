"""Giving each frame's detections the ids of the tracks that they continue."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from jaxtrain.recipes.track.objects import Objects


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ((first[:, None] - second) ** 2).sum(-1)


def _greedy(costs: np.ndarray) -> list[tuple[int, int]]:
    """Each row in turn takes its cheapest free column. Barred pairs cost infinitely much."""
    costs, pairs = costs.copy(), []
    for row, own in enumerate(costs):
        if np.isfinite(own).any():
            pairs.append((row, column := int(own.argmin())))
            costs[:, column] = np.inf
    return pairs


def _hungarian(costs: np.ndarray) -> list[tuple[int, int]]:
    allowed = np.isfinite(costs)
    rows, columns = linear_sum_assignment(np.where(allowed, costs, costs[allowed].sum() + 1))
    return [pair for pair in zip(rows, columns, strict=True) if allowed[pair]]


MATCHINGS = {"greedy": _greedy, "hungarian": _hungarian}


class Tracker:
    """For one video. A track that finds no detection waits where it is, unreported, until its `max_age`-th miss."""

    def __init__(self, new_threshold: float, matching: str = "greedy", max_age: int = 0):
        self._new_threshold, self._match, self._max_age = new_threshold, MATCHINGS[matching], max_age
        self._tracks = Objects(box=np.zeros((0, 4)), point=np.zeros((0, 2)))
        self._tracks.update(dict.fromkeys(("label", "id", "age"), np.zeros(0, int)))
        self._last_id = 0

    def step(self, found: Objects, public: np.ndarray | None = None) -> Objects:
        """Of detections, the best first, those that are tracked. Given `public` centres (N, 2), tracks start there."""
        tracks, earlier, areas = self._tracks, found["point"] + found.get("tracking", 0), found.sides.prod(1)
        costs = _squared_distances(earlier, tracks["point"])
        barred = (costs > np.minimum(areas[:, None], tracks.sides.prod(1))) | (
            found["label"][:, None] != tracks["label"]
        )
        rows, columns = np.array(self._match(np.where(barred, np.inf, costs)), int).reshape(-1, 2).T
        ids = np.zeros(found.count, int)
        ids[rows] = tracks["id"][columns]

        starting = np.flatnonzero(ids == 0) if public is None else _vouched_for(earlier, areas, ids == 0, public)
        starting = starting[found["score"][starting] > self._new_threshold]
        ids[starting] = self._last_id + 1 + np.arange(len(starting))
        self._last_id += len(starting)

        waiting = tracks.only(~np.isin(tracks["id"], ids) & (tracks["age"] < self._max_age))
        tracked = found.having(id=ids).only(np.concatenate([rows, starting]))
        aged = [waiting.having(age=waiting["age"] + 1), tracked.having(age=np.ones(tracked.count, int))]
        self._tracks = Objects.joined(aged)
        return tracked


def _vouched_for(points: np.ndarray, areas: np.ndarray, free: np.ndarray, public: np.ndarray) -> np.ndarray:
    """For each public detection in turn, the nearest free one of ours, if it is near enough for its size."""
    distances, chosen = np.where(free, _squared_distances(public, points), np.inf), []
    for own in distances if free.any() else ():
        if own[nearest := own.argmin()] < areas[nearest]:
            chosen.append(nearest)
            distances[:, nearest] = np.inf
    return np.array(chosen, int)
