"""Generated videos: the common scenes, and for 3D a street of cuboids with a simulated radar."""

import zlib
from functools import partial

import numpy as np
from ml_collections import ConfigDict
from scipy.ndimage import find_objects

from jaxtrain.data.scenes import Scene
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Video
from jaxtrain.recipes.track.layouts.street import Street
from jaxtrain.recipes.track.objects import Objects

CATEGORIES = {1: "object"}
# A standing figure, in shares of a box: the nose, then the left eye, ear, shoulder, elbow, wrist, hip, knee and ankle.
_LEFT = np.array(
    [(0.55, 0.1), (0.6, 0.13), (0.68, 0.28), (0.8, 0.42), (0.86, 0.56), (0.6, 0.56), (0.64, 0.74), (0.66, 0.9)]
)
_FIGURE = np.vstack([(0.5, 0.15), np.stack([_LEFT, _LEFT * [-1, 1] + [1, 0]], 1).reshape(-1, 2)])


def _image(scene: Scene, time: int) -> np.ndarray:
    return scene.render(time)[0]


def _flat(seed: list[int], settings: ConfigDict) -> list[Frame]:
    """Each box holds what is visible of its object."""
    scene, frames = Scene(seed, tuple(settings.size), (2, 4)), []
    for time in range(settings.frames):
        extents = {id: x for id, x in enumerate(find_objects(scene.render(time)[1]), 1) if x}
        objects = Objects.labelled([(x.start, y.start, x.stop, y.stop) for y, x in extents.values()], ids=list(extents))
        joints = objects["box"][:, None, :2] + _FIGURE * objects.sides[:, None]
        objects["joints"] = np.pad(joints, ((0, 0), (0, 0), (0, 1)), constant_values=2)
        frames.append(Frame(time + 1, partial(_image, scene, time), objects))
    return frames


def read(config: ConfigDict, split: str) -> Dataset:
    """Each name of a split gives other videos."""
    settings, videos = config.data.generated, []
    solid = bool({"ddd", "velocity", "nuscenes_att"} & set(config.model.heads))
    for number in range(settings.train if split == "train" else settings.test):
        seed = [zlib.crc32(split.encode()), number]
        frames = (
            list(map(Street(seed, settings.size).frame, range(settings.frames))) if solid else _flat(seed, settings)
        )
        frames = [frame._replace(id=number * settings.frames + frame.number) for frame in frames]
        videos.append(Video(f"scene{number:03d}", frames))
    return Dataset("coco" if solid or "pose" in config.model.heads else "mot", "the generated data", CATEGORIES, videos)
