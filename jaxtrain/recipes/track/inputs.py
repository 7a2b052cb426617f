"""The preprocessing that training and inference share: the input's geometry, the camera and the radar's pillars."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxtrain.recipes.track.geometry import default_camera
from jaxtrain.recipes.track.heads import STRIDE
from jaxtrain.recipes.track.layouts.records import Frame
from jaxtrain.recipes.track.radar import RadarSettings, points_in_view, render_pillars


@dataclass(frozen=True)
class InputSettings:
    """The keys of the config's `data` section that say how a frame becomes the network's input."""

    size: tuple[int, int]
    whole_frame: bool
    focal_length: float

    @property
    def grid_size(self) -> tuple[int, int]:
        """The height and width of the output grid."""
        height, width = self.size
        return height // STRIDE, width // STRIDE


def camera_matrix(frame: Frame, image_size: Sequence[int], focal_length: float) -> np.ndarray:
    """Returns the frame's calibration (3, 4), or a default camera if it has none."""
    return default_camera(image_size, focal_length) if frame.calib is None else frame.calib


def frame_pillars(
    frame: Frame, image_size: Sequence[int], crop: np.ndarray, settings: InputSettings, radar: RadarSettings
) -> np.ndarray:
    """Returns the frame's radar pillars (H, W, 3) on the output grid. `crop` maps the frame to the network's input."""
    calib = camera_matrix(frame, image_size, settings.focal_length)
    points = np.zeros((0, 5)) if frame.radar is None else frame.radar
    points = points_in_view(points, calib, image_size, radar.max_distance)
    return render_pillars(points, calib, crop / STRIDE, settings.grid_size, radar.pillar)
