"""A video's jitter, and how far a warp is from the stable video's framing."""

from collections import deque

import numpy as np

from jaxtrain.data.images import shrink_to_fit
from jaxtrain.recipes.stabilise import spline
from jaxtrain.recipes.stabilise.tracking import find_corners, to_grey, track_points

_MAX_TRACKING_SIDE = 640
_MAX_CORNERS = 200
_MIN_TRACKED_CORNERS = 4


class Jitter:
    """Measures the acceleration of tracked corners, in pixels per frame squared. A steady pan has none."""

    def __init__(self) -> None:
        self._window = deque[np.ndarray](maxlen=3)

    def add(self, frame: np.ndarray) -> float:
        """Returns the median acceleration at the previous frame, or NaN if too few corners could be tracked."""
        self._window.append(to_grey(shrink_to_fit(frame, _MAX_TRACKING_SIDE)))
        if len(self._window) < 3:
            return np.nan
        before, middle, after = self._window
        corners = find_corners(middle, _MAX_CORNERS)
        second_differences = track_points(middle, before, corners) + track_points(middle, after, corners) - 2 * corners
        accelerations = np.linalg.norm(second_differences, axis=1)
        if np.isfinite(accelerations).sum() < _MIN_TRACKED_CORNERS:
            return np.nan
        return float(np.nanmedian(accelerations)) * frame.shape[1] / middle.shape[1]


class JitterComparison:
    """Measures the jitter of a stabilised video and of its shaky input together."""

    def __init__(self) -> None:
        self._shaky = Jitter()
        self._steady = Jitter()

    def add(self, shaky: np.ndarray, steady: np.ndarray) -> dict[str, float]:
        """Returns both jitters. If either frame cannot be tracked, the output gets the input's, which may be NaN."""
        input_jitter = self._shaky.add(shaky)
        jitter = self._steady.add(steady)
        if not (np.isfinite(input_jitter) and np.isfinite(jitter)):
            jitter = input_jitter
        return {"jitter": jitter, "input_jitter": input_jitter}


def match_errors(offsets: np.ndarray, matches: np.ndarray, size: tuple[int, ...]) -> dict[str, float]:
    """Returns the mean distance in pixels between matched points (N, 4), with and without the warp. NaN if N is 0."""
    if not len(matches):
        return {"match_error": np.nan, "input_match_error": np.nan}
    shaky_points, stable_points = np.hsplit(matches, 2)

    def mean_distance(points: np.ndarray) -> float:
        return np.linalg.norm(spline.to_pixels(points, size) - spline.to_pixels(shaky_points, size), axis=1).mean()

    return {
        "match_error": mean_distance(spline.map_points_on_host(offsets, stable_points)),
        "input_match_error": mean_distance(stable_points),
    }
