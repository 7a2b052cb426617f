"""Boxes and clicks, in a frame's own pixels: x to the right and y down from its top-left corner."""

from collections.abc import Sequence

import numpy as np

from jaxtrain.errors import UsageError
from jaxtrain.recipes.vos.sizes import Size

Point = Sequence[float]  # x, y
Box = Sequence[float]  # x0, y0, x1, y1
NEGATIVE, POSITIVE, TOP_LEFT, BOTTOM_RIGHT = range(4)  # The labels of points, which are SAM's.
MAX_CLICKS = 64  # For one object on one frame.


def checked_points(
    label: int,
    box: Box | None,
    points: Sequence[Point],
    negative_points: Sequence[Point],
    size: Size,
    stands_alone: bool,
) -> np.ndarray:
    """Returns one object's prompts as rows (P, 3) of x, y and label, with the corners of its box first.

    A prompt that `stands_alone` corrects no prediction, so it must show where the object is.
    """
    rows = [] if box is None else _corners(label, box, size)
    if len(points) + len(negative_points) > MAX_CLICKS:
        raise UsageError(f"Object {label} has more than {MAX_CLICKS} clicks on one frame. Give it a mask instead.")
    for kind, clicks in ((POSITIVE, points), (NEGATIVE, negative_points)):
        rows += [(*_click(label, click, size), kind) for click in clicks]
    if stands_alone and all(row[2] == NEGATIVE for row in rows):
        raise UsageError(f"Object {label} has only negative clicks. Add a box, or a click on the object.")
    return np.array(rows, float)


def _numbers(what: str, values: object, count: int) -> list[float]:
    try:
        array = np.asarray(values)
        if array.shape == (count,) and array.dtype.kind in "iuf" and np.isfinite(array).all():
            return array.astype(float).tolist()
    except ValueError:
        pass
    raise UsageError(f"{what} must be {count} numbers, not {values!r:.80}.")


def _click(label: int, click: Point, size: Size) -> list[float]:
    (x, y), (height, width) = _numbers(f"A click on object {label}", click, 2), size
    if not (0 <= x < width and 0 <= y < height):
        raise UsageError(
            f"The click at {x:g},{y:g} lies outside the frame of {width}x{height} pixels. "
            "Give x and then y, in pixels from the top-left corner."
        )
    return [x, y]


def _corners(label: int, box: Box, size: Size) -> list[tuple[float, ...]]:
    """A box may reach past the frame's edge, and is cut off there."""
    given, (height, width) = _numbers(f"The box of object {label}", box, 4), size
    left, top, right, bottom = np.clip(given, 0, [width, height] * 2).tolist()
    if right - left < 1 or bottom - top < 1 or max(given) <= 1:
        raise UsageError(
            f"The box {','.join(f'{value:g}' for value in given)} is empty in the frame of {width}x{height} pixels. "
            "Give its left, top, right and bottom edge in pixels, and not its width and height."
        )
    return [(left, top, TOP_LEFT), (right, bottom, BOTTOM_RIGHT)]
