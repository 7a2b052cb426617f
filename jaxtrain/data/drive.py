"""Synthetic driving scenes with exact labels, depth and camera poses.

A camera drives over a ground plane, past upright shapes, towards a backdrop. Coordinates are in metres from the
camera's position at time 0, with x to the right, y down and z forward.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from jaxtrain.data.scenes import SHAPES, shape_sprite, texture

CLASSES = ["backdrop", "ground", *SHAPES[1:]]
FOCAL = 0.7  # The focal length, as a fraction of the image's width.
_CAMERA_HEIGHT = 1.5
_SUPERSAMPLING = 2
_TEXTURE_SIDE = 128
_BACKDROP_COLOUR = (130, 150, 180)
_GROUND_COLOUR = (120, 110, 90)
_Y_AXIS, _Z_AXIS = 1, 2


class _Plane(NamedTuple):
    """A textured plane that is normal to a coordinate axis."""

    label: int
    axis: int
    distance: float  # The plane's coordinate on `axis`.
    corner: np.ndarray  # (2,): the coordinates of the texture's corner on the other two axes.
    side: float  # The texture's side in metres.
    texture: np.ndarray  # An RGB texture repeats over the whole plane. An RGBA one is a single shape.


class View(NamedTuple):
    image: np.ndarray  # RGB uint8 (H, W, 3).
    labels: np.ndarray  # uint8 (H, W), indices into `CLASSES`.
    depth: np.ndarray  # float32 (H, W), in metres.


class Drive:
    """A scene that is determined by its seed.

    The lighting differs between scenes, so that a few of them do not cover every appearance of a class.
    """

    def __init__(self, seed: Sequence[int], size: Sequence[int]):
        rng = np.random.default_rng(seed)
        self._size = tuple(size)
        self._velocity = rng.uniform([-0.05, 0, 0.4], [0.05, 0, 0.6])
        self._yaw_rate = rng.normal(0, 0.003)
        self._lighting = rng.uniform(0.7, 1.2) * rng.uniform(0.8, 1.2, 3)
        backdrop = texture(rng, _TEXTURE_SIDE, 16, 30, rng.normal(_BACKDROP_COLOUR, 15))
        ground = texture(rng, _TEXTURE_SIDE, 16, 30, rng.normal(_GROUND_COLOUR, 15))
        self._planes = [
            _Plane(0, _Z_AXIS, rng.uniform(18, 24), rng.uniform(-30, 30, 2), 30, backdrop),
            _Plane(1, _Y_AXIS, _CAMERA_HEIGHT, rng.uniform(-30, 30, 2), 10, ground),
        ]
        for distance in rng.uniform(4, 12, rng.integers(2, 6)):
            label = int(rng.integers(2, len(CLASSES)))
            side = rng.uniform(2.2, 3.2)
            corner = np.array([distance * rng.uniform(-0.6, 0.6) - side / 2, _CAMERA_HEIGHT - 0.85 * side])
            sprite = shape_sprite(rng, _TEXTURE_SIDE // 4, CLASSES[label])
            self._planes.append(_Plane(label, _Z_AXIS, distance, corner, side, sprite))

    def pose(self, time: int) -> np.ndarray:
        """Returns the transform (4, 4) from the camera's coordinates at time 0 to those at `time`."""
        rotation, _ = cv2.Rodrigues(np.array([0, time * self._yaw_rate, 0]))
        translation = -rotation @ (time * self._velocity[:, None])
        return np.block([[rotation, translation], [0, 0, 0, 1]])

    def render(self, time: int) -> View:
        """Returns the view at `time`. The image is antialiased, while labels and depth are sampled at pixel centres."""
        supersampled = self._cast_rays(time, [_SUPERSAMPLING * side for side in self._size]).image
        image = cv2.resize(supersampled, self._size[::-1], interpolation=cv2.INTER_AREA) * self._lighting
        return self._cast_rays(time, self._size)._replace(image=image.clip(0, 255).astype(np.uint8))

    def _cast_rays(self, time: int, size: Sequence[int]) -> View:
        principal_point = (np.array(size)[:, None, None] - 1) / 2
        y, x = (np.indices(size) - principal_point) / (FOCAL * size[1])
        rays = np.dstack([x, y, np.ones(size)]) @ self.pose(time)[:3, :3]
        origin = time * self._velocity
        view = View(np.zeros((*size, 3), np.uint8), np.zeros(size, np.uint8), np.full(size, np.inf, np.float32))
        for plane in self._planes:
            depth = (plane.distance - origin[plane.axis]) / np.maximum(rays[..., plane.axis], 1e-3)
            points = np.delete(origin + depth[..., None] * rays, plane.axis, -1)
            texels = ((points - plane.corner) * len(plane.texture) / plane.side).astype(np.float32)
            has_alpha = plane.texture.shape[2] == 4
            border = cv2.BORDER_CONSTANT if has_alpha else cv2.BORDER_REFLECT
            colours = cv2.remap(plane.texture, texels.clip(-999, 999), None, cv2.INTER_LINEAR, borderMode=border)
            visible = depth < view.depth
            if has_alpha:
                visible &= colours[..., 3] > 127
            view.image[visible] = colours[visible, :3]
            view.labels[visible] = plane.label
            view.depth[visible] = depth[visible]
        return view
