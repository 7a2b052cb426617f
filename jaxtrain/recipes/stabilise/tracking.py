"""What OpenCV finds in frames, with no network: matches, flow, and a video's jitter."""

from collections import deque

import cv2
import numpy as np

from jaxtrain.data.images import shrunk

_WINDOW = 15
_ROUND_TRIP = 0.5  # Pixels by which a point may miss its start when it is followed back.
_MEASURED_SIDE = 640
_LEAST_POINTS = 4


def _grey(frame: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)


def _corners(grey: np.ndarray, count: int) -> np.ndarray:
    """(N, 2), away from the black margins that a stabiliser leaves."""
    black = cv2.morphologyEx(np.pad(grey <= 2, 2, constant_values=True).view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
    clear = 1 - cv2.dilate(black, np.ones((_WINDOW, _WINDOW)))[2:-2, 2:-2]
    found = cv2.goodFeaturesToTrack(grey, count, 0.01, max(grey.shape) / 50, mask=clear)
    return np.zeros((0, 2), np.float32) if found is None else found[:, 0]


def _followed(start: np.ndarray, end: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N, 2), NaN where a point is lost."""
    if not len(points):
        return points
    settings = {"winSize": (_WINDOW, _WINDOW), "maxLevel": 4}
    there, found, _ = cv2.calcOpticalFlowPyrLK(start, end, points, None, **settings)  # type: ignore[call-overload]
    back, returned, _ = cv2.calcOpticalFlowPyrLK(end, start, there, None, **settings)  # type: ignore[call-overload]
    return np.where(
        found & returned & (np.linalg.norm(back - points, axis=1, keepdims=True) < _ROUND_TRIP), there, np.nan
    )


def find_matches(shaky: np.ndarray, stable: np.ndarray, count: int) -> np.ndarray:
    """(N, 4) in pixels: a shaky point, and then the stable one."""
    points = _corners(_grey(stable), count)
    matches = np.hstack([_followed(_grey(stable), _grey(shaky), points), points])
    return matches[np.isfinite(matches[:, 0])]


def find_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(H, W, 2), by dense inverse search (Kroeger et al., 2016), which fails on tiny frames unless they are padded."""
    height, width = first.shape[:2]
    padded = [np.pad(_grey(x), [(0, max(0, 64 - side)) for side in (height, width)], "edge") for x in (first, second)]
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return search.calc(padded[0], padded[1], None)[:height, :width]  # type: ignore[call-overload]


class Jitter:
    """How much tracked corners change their velocity from one frame to the next, in pixels. A steady pan has none."""

    def __init__(self) -> None:
        self._window = deque[np.ndarray](maxlen=3)

    def add(self, frame: np.ndarray) -> float:
        """The median over the corners of the frame before, or NaN if too few could be followed both ways."""
        self._window.append(_grey(shrunk(frame, _MEASURED_SIDE)))
        if len(self._window) < 3:
            return np.nan
        before, now, after = self._window
        points = _corners(now, 200)
        changes = np.linalg.norm(_followed(now, before, points) + _followed(now, after, points) - 2 * points, axis=1)
        if np.isfinite(changes).sum() < _LEAST_POINTS:
            return np.nan
        return float(np.nanmedian(changes)) * frame.shape[1] / now.shape[1]


class JitterComparison:
    def __init__(self) -> None:
        self._shaky, self._steady = Jitter(), Jitter()

    def add(self, shaky: np.ndarray, steady: np.ndarray) -> dict[str, float]:
        """An output that cannot be tracked has gained nothing. Where the input cannot be, there is no score."""
        before, after = self._shaky.add(shaky), self._steady.add(steady)
        return {"jitter": after if np.isfinite(before + after) else before, "input_jitter": before}
