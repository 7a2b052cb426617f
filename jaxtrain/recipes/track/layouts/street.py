"""Generated video of cuboids that drive about, with a simulated radar."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np

from jaxtrain.data.scenes import texture
from jaxtrain.recipes.track.geometry import assumed_camera, bearing, cuboids, projected, wrapped
from jaxtrain.recipes.track.layouts.records import Frame
from jaxtrain.recipes.track.objects import Objects

_SIZE, _INTERVAL = (1.5, 1.8, 4.0), 0.1  # Metres; seconds between frames.
_MOVING, _PARKED = 6, 7  # nuScenes' attributes.
_FACES = {
    (0, 1, 3, 2): 1.0,
    (4, 6, 7, 5): 0.35,
    (0, 2, 6, 4): 0.65,
    (1, 5, 7, 3): 0.65,
    (2, 3, 7, 6): 0.8,
}  # Their shades.
_RETURNS, _CLUTTER, _MISS_CHANCE, _NOISE = 4, 2, 0.1, 0.1


class Street:
    """The cuboids' sizes and the ground's height under each vary, so that an image alone leaves depth uncertain."""

    def __init__(self, seed: Sequence[int], size: Sequence[int]):
        rng, count = np.random.default_rng(seed), 3
        self._seed, self._size, self._calib = seed, size, assumed_camera(size, 1.2 * size[1])
        self._backdrop = texture(rng, max(size), 8, 15, rng.uniform(20, 70, 3))[: size[0], : size[1]]
        depths, lanes = rng.uniform(12, 24, count), np.array([-0.26, 0, 0.26]) + rng.uniform(-0.04, 0.04, count)
        self._starts = np.column_stack([lanes * depths, rng.uniform(1, 3.5, count), depths])
        self._sizes, self._yaws = rng.uniform(0.7, 1.3, (count, 1)) * _SIZE, rng.uniform(-np.pi, np.pi, count)
        speeds = rng.uniform(1, 2, (count, 1)) * (rng.random((count, 1)) < 0.7)
        self._velocities = speeds * np.column_stack([np.cos(self._yaws), np.zeros(count), -np.sin(self._yaws)])
        self._colours = rng.uniform(150, 255, (count, 3))

    def _corners(self, time: int) -> tuple[np.ndarray, np.ndarray]:
        """After three seconds all stand still, and so stay in front of the camera."""
        locations = self._starts + min(time * _INTERVAL, 3) * self._velocities
        return locations, cuboids(locations, self._sizes, self._yaws)

    def _image(self, time: int) -> np.ndarray:
        image, (locations, corners) = self._backdrop.copy(), self._corners(time)
        for own in np.argsort(-locations[:, 2]):
            for face, shade in _FACES.items():
                middle = corners[own, face].mean(0)
                if middle @ (middle - corners[own].mean(0)) < 0:  # It faces the camera.
                    outline = (16 * projected(corners[own, face], self._calib)).round().astype(np.int32)
                    cv2.fillConvexPoly(image, outline, (shade * self._colours[own]).tolist(), cv2.LINE_AA, 4)
        return image

    def _radar(self, time: int, locations: np.ndarray) -> np.ndarray:
        """A few noisy returns from most objects, among some from nothing."""
        rng = np.random.default_rng([*self._seed, 1 + time])
        true = np.hstack([locations, self._velocities[:, ::2]])[rng.random(len(locations)) > _MISS_CHANCE]
        returns = rng.normal(true.repeat(_RETURNS, 0), [0.4, 0, _NOISE, _NOISE, _NOISE])
        return np.vstack([returns, rng.uniform([-8, 1, 10, 0, 0], [8, 3.5, 30, 0, 0], (_CLUTTER, 5))])

    def frame(self, time: int) -> Frame:
        locations, corners = self._corners(time)
        outlines, centres = projected(corners, self._calib), projected(corners.mean(1), self._calib)
        boxes = np.hstack([outlines.min(1), outlines.max(1)]).clip(0, np.tile(self._size[::-1], 2))
        objects = Objects.labelled(boxes, centre=centres, depth=locations[:, 2], location=locations, size=self._sizes)
        objects.update(yaw=self._yaws, alpha=wrapped(self._yaws - bearing(centres[:, 0], self._calib)))
        objects.update(velocity=self._velocities, attribute=np.where(self._velocities.any(1), _MOVING, _PARKED))
        seen, points = objects.only((objects.sides > 1).all(1)), self._radar(time, locations)
        return Frame(time + 1, partial(self._image, time), seen, calib=self._calib, radar=points)
