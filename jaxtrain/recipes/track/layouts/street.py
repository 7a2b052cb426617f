"""A generated video of moving cuboids, with 3D labels and a simulated radar."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np

from jaxtrain.data.scenes import texture
from jaxtrain.recipes.track.geometry import cuboid_corners, default_camera, project, ray_angles, wrap_angles
from jaxtrain.recipes.track.layouts.records import Frame
from jaxtrain.recipes.track.objects import Objects

_CAR_COUNT = 3
_CAR_SIZE = (1.5, 1.8, 4.0)  # The typical height, width and length in metres.
_LANES = np.array([-0.26, 0, 0.26])  # Each car's typical ratio of x to z.
_MOVING_PROBABILITY = 0.7
_FRAME_SECONDS = 0.1
_DRIVING_SECONDS = 3  # The cars then stop, so that they stay in front of the camera.
_VEHICLE_MOVING, _VEHICLE_PARKED = 6, 7  # The ids of nuScenes' attributes.
# The brightness of each face, by the indices of its corners.
_FACE_SHADES = {(0, 1, 3, 2): 1.0, (4, 6, 7, 5): 0.35, (0, 2, 6, 4): 0.65, (1, 5, 7, 3): 0.65, (2, 3, 7, 6): 0.8}
_SUBPIXEL_BITS = 4

_RETURNS_PER_CAR = 4
_CLUTTER_RETURNS = 2
_MISS_PROBABILITY = 0.1
_RADAR_STD = (0.4, 0, 0.1, 0.1, 0.1)  # The noise in x, y, z, vx and vz.


class Street:
    """One scene. The cars' sizes and the ground's height under each vary, so an image alone leaves depth uncertain."""

    def __init__(self, seed: Sequence[int], size: Sequence[int]):
        rng = np.random.default_rng(seed)
        height, width = size
        self._seed = seed
        self._size = size
        self._calib = default_camera(size, 1.2 * width)
        backdrop_colour = rng.uniform(20, 70, 3)
        self._backdrop = texture(rng, max(size), 8, 15, backdrop_colour)[:height, :width]

        depths = rng.uniform(12, 24, _CAR_COUNT)
        lanes = _LANES + rng.uniform(-0.04, 0.04, _CAR_COUNT)
        ground_levels = rng.uniform(1, 3.5, _CAR_COUNT)
        self._start_locations = np.column_stack([lanes * depths, ground_levels, depths])
        self._car_sizes = rng.uniform(0.7, 1.3, (_CAR_COUNT, 1)) * _CAR_SIZE
        self._yaws = rng.uniform(-np.pi, np.pi, _CAR_COUNT)
        speeds = rng.uniform(1, 2, (_CAR_COUNT, 1))
        is_moving = rng.random((_CAR_COUNT, 1)) < _MOVING_PROBABILITY
        headings = np.column_stack([np.cos(self._yaws), np.zeros(_CAR_COUNT), -np.sin(self._yaws)])
        self._velocities = speeds * is_moving * headings
        self._colours = rng.uniform(150, 255, (_CAR_COUNT, 3))

    def frame(self, time: int) -> Frame:
        """Returns the frame at an index from 0. Its image is rendered when it is read."""
        locations = self._locations(time)
        corners = cuboid_corners(locations, self._car_sizes, self._yaws)
        outlines = project(corners, self._calib)
        centres = project(corners.mean(1), self._calib)
        boxes = np.hstack([outlines.min(1), outlines.max(1)]).clip(0, np.tile(self._size[::-1], 2))
        objects = Objects.from_labels(boxes).with_columns(
            centre=centres,
            depth=locations[:, 2],
            location=locations,
            size=self._car_sizes,
            yaw=self._yaws,
            alpha=wrap_angles(self._yaws - ray_angles(centres[:, 0], self._calib)),
            velocity=self._velocities,
            attribute=np.where(self._velocities.any(1), _VEHICLE_MOVING, _VEHICLE_PARKED),
        )
        visible = objects.select((objects.box_sizes > 1).all(1))
        return Frame(time + 1, partial(self._render, time), visible, calib=self._calib, radar=self._radar_points(time))

    def _locations(self, time: int) -> np.ndarray:
        return self._start_locations + min(time * _FRAME_SECONDS, _DRIVING_SECONDS) * self._velocities

    def _render(self, time: int) -> np.ndarray:
        image = self._backdrop.copy()
        locations = self._locations(time)
        corners = cuboid_corners(locations, self._car_sizes, self._yaws)
        for car in np.argsort(-locations[:, 2]):
            for face, shade in _FACE_SHADES.items():
                face_centre = corners[car, face].mean(0)
                outward_normal = face_centre - corners[car].mean(0)
                faces_camera = face_centre @ outward_normal < 0
                if faces_camera:
                    outline = (2**_SUBPIXEL_BITS * project(corners[car, face], self._calib)).round().astype(np.int32)
                    colour = (shade * self._colours[car]).tolist()
                    cv2.fillConvexPoly(image, outline, colour, cv2.LINE_AA, _SUBPIXEL_BITS)
        return image

    def _radar_points(self, time: int) -> np.ndarray:
        """Returns a few noisy returns from most cars, and some clutter, as (N, 5)."""
        rng = np.random.default_rng([*self._seed, 1 + time])
        exact_points = np.hstack([self._locations(time), self._velocities[:, ::2]])
        is_detected = rng.random(_CAR_COUNT) > _MISS_PROBABILITY
        returns = rng.normal(exact_points[is_detected].repeat(_RETURNS_PER_CAR, 0), _RADAR_STD)
        clutter = rng.uniform([-8, 1, 10, 0, 0], [8, 3.5, 30, 0, 0], (_CLUTTER_RETURNS, 5))
        return np.vstack([returns, clutter])
