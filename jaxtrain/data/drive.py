"""Generated scenes in depth: ground, a backdrop and upright cut-outs, seen from a camera that drives through them.

Axes are x right, y down and z ahead, in metres, from where the camera is at time 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from jaxtrain.data.scenes import SHAPES, cut_out, texture

CLASSES = ["backdrop", "ground", *SHAPES[1:]]
FOCAL = 0.7  # As a share of the width.
_CAMERA_HEIGHT, _SUPERSAMPLING, _TEXELS = 1.5, 2, 128


class _Plane(NamedTuple):
    label: int
    axis: int  # The one that it is normal to,
    distance: float  # and where it crosses that.
    corner: np.ndarray  # (2,): of its picture, on the other two axes.
    side: float
    picture: np.ndarray  # A cut-out has an alpha channel. The others repeat.


class View(NamedTuple):
    image: np.ndarray  # RGB uint8 (H, W, 3).
    labels: np.ndarray  # (H, W), as is the next.
    depth: np.ndarray


class Drive:
    """A function of its seed. Each has a light of its own, so that few scenes do not show every look of a class."""

    def __init__(self, seed: Sequence[int], size: Sequence[int]):
        rng, self._size = np.random.default_rng(seed), tuple(size)
        self._step, self._turn = rng.uniform([-0.05, 0, 0.4], [0.05, 0, 0.6]), rng.normal(0, 0.003)
        self._light = rng.uniform(0.7, 1.2) * rng.uniform(0.8, 1.2, 3)
        backdrop, ground = (texture(rng, _TEXELS, 16, 30, rng.normal(x, 15)) for x in ((130, 150, 180), (120, 110, 90)))
        self._planes = [
            _Plane(0, 2, rng.uniform(18, 24), rng.uniform(-30, 30, 2), 30, backdrop),
            _Plane(1, 1, _CAMERA_HEIGHT, rng.uniform(-30, 30, 2), 10, ground),
        ]
        for distance in rng.uniform(4, 12, rng.integers(2, 6)):
            label, side = int(rng.integers(2, len(CLASSES))), rng.uniform(2.2, 3.2)
            corner = np.array([distance * rng.uniform(-0.6, 0.6) - side / 2, _CAMERA_HEIGHT - 0.85 * side])
            self._planes.append(_Plane(label, 2, distance, corner, side, cut_out(rng, _TEXELS // 4, CLASSES[label])))

    def pose(self, time: int) -> np.ndarray:
        """(4, 4): from the camera's axes at time 0 to those at `time`."""
        turn = cv2.Rodrigues(np.array([0, time * self._turn, 0]))[0]
        return np.block([[turn, -turn @ (time * self._step[:, None])], [0, 0, 0, 1]])

    def render(self, time: int) -> View:
        fine = self._traced(time, [_SUPERSAMPLING * side for side in self._size]).image
        image = cv2.resize(fine, self._size[::-1], interpolation=cv2.INTER_AREA) * self._light
        return self._traced(time, self._size)._replace(image=image.clip(0, 255).astype(np.uint8))

    def _traced(self, time: int, size: Sequence[int]) -> View:
        y, x = (np.indices(size) - (np.array(size)[:, None, None] - 1) / 2) / (FOCAL * size[1])
        rays, origin = np.dstack([x, y, np.ones(size)]) @ self.pose(time)[:3, :3], time * self._step
        view = View(np.zeros((*size, 3), np.uint8), np.zeros(size, np.uint8), np.full(size, np.inf, np.float32))
        for plane in self._planes:
            depth = (plane.distance - origin[plane.axis]) / np.maximum(rays[..., plane.axis], 1e-3)
            points = np.delete(origin + depth[..., None] * rays, plane.axis, -1)
            texels = ((points - plane.corner) * len(plane.picture) / plane.side).astype(np.float32)
            solid = plane.picture.shape[2] == 3
            border = cv2.BORDER_REFLECT if solid else cv2.BORDER_CONSTANT
            drawn = cv2.remap(plane.picture, texels.clip(-999, 999), None, cv2.INTER_LINEAR, borderMode=border)
            seen = (depth < view.depth) & (solid or drawn[..., 3] > 127)
            view.image[seen], view.labels[seen], view.depth[seen] = drawn[seen, :3], plane.label, depth[seen]
        return view
