"""Drawing objects, heat maps and the view from above. Images are RGB uint8 (H, W, 3)."""

from collections.abc import Sequence
from itertools import combinations

import cv2
import numpy as np

from jaxtrain.recipes.track.geometry import cuboids, projected
from jaxtrain.recipes.track.objects import Objects
from jaxtrain.reports.drawing import colour_of, with_boxes

_BONES = [(0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12)]
_BONES += [(11, 12), (11, 13), (13, 15), (12, 14), (14, 16)]
# A cuboid's edges join corners whose numbers differ in one bit. A cross marks its front.
_EDGES = [(a, b) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1] + [(0, 3), (1, 2)]
_FOOTPRINT = [(0, 1), (1, 5), (5, 4), (4, 0)]
_TRUE, _FOUND, _RADAR, _ARROW = (0, 160, 0), (220, 0, 0), (0, 110, 255), (255, 0, 255)
_NEAREST, _TOP_VIEW_METRES = 0.1, 64


def _line(canvas: np.ndarray, ends: np.ndarray, colour: Sequence[int], arrow: bool = False) -> None:
    if np.all(abs(ends) < 2**15):  # A wild estimate, or NaN, would overflow.
        draw, thickness = cv2.arrowedLine if arrow else cv2.line, 1 + max(canvas.shape) // 1000
        start, end = ends.round().astype(int).tolist()
        draw(canvas, start, end, colour, thickness, cv2.LINE_AA)


def _dots(canvas: np.ndarray, points: np.ndarray, colour: Sequence[int]) -> None:
    for point in points[(abs(points) < 2**15).all(1)].round().astype(int).tolist():
        cv2.circle(canvas, point, 2 + max(canvas.shape) // 600, colour, -1, cv2.LINE_AA)


def _corners(objects: Objects) -> np.ndarray:
    return cuboids(objects["location"], objects["size"], objects["yaw"])


def annotated(
    image: np.ndarray,
    objects: Objects,
    classes: Sequence[str],
    calib: np.ndarray | None,
    radar: np.ndarray | None = None,
) -> np.ndarray:
    """With boxes or cuboids, skeletons, arrows to where the objects were, and radar points. Each track has a colour."""
    canvas, tints, texts = image.copy(), objects.get("id", objects["label"]), []
    for row, tint in enumerate(tints):
        own = {name: column[row] for name, column in objects.items()}
        words = [str(own["id"])] if "id" in own else [f"{own['score']:.2f}"] * bool(own["score"] < 1)
        words += [classes[own["label"]]] * (len(classes) > 1) + ([f"{own['depth']:.0f} m"] if "depth" in own else [])
        texts.append(" ".join(words))
        if (
            "location" in own
            and calib is not None
            and (corners := _corners(objects.only([row]))[0])[:, 2].min() > _NEAREST
        ):
            for edge in _EDGES:
                _line(canvas, projected(corners[list(edge)], calib), colour_of(tint))
        for number, bone in enumerate(_BONES if "joints" in own else ()):
            if own["joints"][bone, 2].all():
                _line(canvas, own["joints"][bone, :2], colour_of(number))
        if "tracking" in own:
            _line(canvas, np.stack([own["point"], own["point"] + own["tracking"]]), _ARROW, arrow=True)
    if radar is not None and calib is not None:
        _dots(canvas, projected(radar[radar[:, 2] > _NEAREST, :3], calib), _RADAR)
    corners, sides = (
        objects["box"][:, :2].clip(-(2**15), 2**15),
        objects.sides.clip(0, 0 if "location" in objects else 2**16),
    )
    return with_boxes(canvas, np.hstack([corners, corners + sides]), tints, texts)


def with_heat(image: np.ndarray, heat: np.ndarray, blend: float) -> np.ndarray:
    """Under a map (h, w, C) from 0 to 1, whose channels each have a colour."""
    coloured = (
        np.array([colour_of(channel) for channel in range(heat.shape[-1])])[heat.argmax(-1)] * heat.max(-1)[..., None]
    )
    enlarged = cv2.resize(coloured.astype(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    return cv2.addWeighted(image, 1 - blend, enlarged, blend, 0)


def top_view(true: Objects, found: Objects, radar: np.ndarray | None = None, side: int = 512) -> np.ndarray:
    """The camera is at the bottom. True objects are green and found ones red; an arrow is a second's travel."""

    def placed(points: np.ndarray) -> np.ndarray:
        return points[..., ::2] * [side, -side] / _TOP_VIEW_METRES + [side / 2, side]

    canvas = np.full((side, side, 3), 240, np.uint8)
    if radar is not None:
        _dots(canvas, placed(radar[:, :3]), _RADAR)
    for objects, colour in ((true, _TRUE), (found, _FOUND)):
        for row, corners in enumerate(placed(_corners(objects)) if "location" in objects else ()):
            for edge in _FOOTPRINT:
                _line(canvas, corners[list(edge)], colour)
            _line(canvas, np.stack([corners.mean(0), corners[:2].mean(0)]), colour)
            if "velocity" in objects:
                path = objects["location"][row] + np.outer([0, 1], objects["velocity"][row])
                _line(canvas, placed(path), _ARROW, arrow=True)
    return canvas
