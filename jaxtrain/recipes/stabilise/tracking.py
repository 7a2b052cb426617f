"""Classical motion estimation with OpenCV: corners, Lucas-Kanade tracking and dense flow. Frames are uint8."""

import cv2
import numpy as np

_WINDOW = 15  # The side of the Lucas-Kanade window, in pixels.
_MAX_ROUND_TRIP_ERROR = 0.5  # How many pixels a point may miss its start by when it is tracked back.
_MIN_FLOW_SIDE = 64  # OpenCV's DIS fails on tiny frames, so smaller ones are padded to this.


def to_grey(frame: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)


def find_corners(grey: np.ndarray, max_count: int) -> np.ndarray:
    """Returns corners (N, 2) of a grey frame, away from its edges and from the black margins of a stabilised frame."""
    is_black = np.pad(grey <= 2, 2, constant_values=True).view(np.uint8)
    margins = cv2.morphologyEx(is_black, cv2.MORPH_OPEN, np.ones((3, 3)))  # The opening ignores black specks.
    near_margins = cv2.dilate(margins, np.ones((_WINDOW, _WINDOW)))[2:-2, 2:-2]
    min_distance = max(grey.shape) / 50
    corners = cv2.goodFeaturesToTrack(grey, max_count, 0.01, min_distance, mask=1 - near_margins)
    return np.zeros((0, 2), np.float32) if corners is None else corners[:, 0]


def track_points(source: np.ndarray, target: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Tracks points (N, 2) from one grey frame to another. Those that fail a forward-backward check become NaN."""
    if not len(points):
        return points
    tracked, found_forward = _lucas_kanade(source, target, points)
    tracked_back, found_backward = _lucas_kanade(target, source, tracked)
    round_trip_errors = np.linalg.norm(tracked_back - points, axis=1, keepdims=True)
    is_reliable = found_forward & found_backward & (round_trip_errors < _MAX_ROUND_TRIP_ERROR)
    return np.where(is_reliable, tracked, np.nan)


def find_matches(shaky: np.ndarray, stable: np.ndarray, max_count: int) -> np.ndarray:
    """Returns matches (N, 4) in pixels between two RGB frames, each a shaky point and then its stable point."""
    stable_grey = to_grey(stable)
    stable_points = find_corners(stable_grey, max_count)
    shaky_points = track_points(stable_grey, to_grey(shaky), stable_points)
    matches = np.hstack([shaky_points, stable_points])
    return matches[np.isfinite(matches[:, 0])]


def find_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the flow (H, W, 2) between two RGB frames, by dense inverse search (DIS; Kroeger et al., 2016)."""
    height, width = first.shape[:2]
    padding = [(0, max(0, _MIN_FLOW_SIDE - side)) for side in (height, width)]
    first_padded = np.pad(to_grey(first), padding, "edge")
    second_padded = np.pad(to_grey(second), padding, "edge")
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return estimator.calc(first_padded, second_padded, None)[:height, :width]  # type: ignore[call-overload]


def _lucas_kanade(source: np.ndarray, target: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where the points (N, 2) are in the target, and whether each was found (N, 1)."""
    options = {"winSize": (_WINDOW, _WINDOW), "maxLevel": 4}
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(source, target, points, None, **options)  # type: ignore[call-overload]
    return tracked, status
