"""Generated videos: moving shapes for 2D, and a street of cuboids with a simulated radar for 3D."""

import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np
from ml_collections import ConfigDict
from scipy.ndimage import find_objects

from jaxtrain.data.scenes import Scene
from jaxtrain.recipes.track.layouts.records import Dataset, Frame, Video
from jaxtrain.recipes.track.layouts.street import Street
from jaxtrain.recipes.track.objects import Objects

CATEGORIES = {1: "object"}
_OBJECT_COUNT_RANGE = (2, 4)
# Every object gets the joints of one standing figure, as fractions of its box's width and height.
_NOSE = (0.5, 0.15)
_LEFT_JOINTS = np.array(
    [
        (0.55, 0.1),  # eye
        (0.6, 0.13),  # ear
        (0.68, 0.28),  # shoulder
        (0.8, 0.42),  # elbow
        (0.86, 0.56),  # wrist
        (0.6, 0.56),  # hip
        (0.64, 0.74),  # knee
        (0.66, 0.9),  # ankle
    ]
)
_RIGHT_JOINTS = _LEFT_JOINTS * [-1, 1] + [1, 0]
_FIGURE = np.vstack([_NOSE, np.stack([_LEFT_JOINTS, _RIGHT_JOINTS], 1).reshape(-1, 2)])
_VISIBLE = 2  # COCO's flag for a joint that is labelled and not occluded.


def generate_split(config: ConfigDict, split: str) -> Dataset:
    """Returns videos that are seeded by the split's name, so that each name gives different ones."""
    settings = config.data.generated
    is_3d = any(head in config.model.heads for head in ("ddd", "velocity", "nuscenes_att"))
    make_frames = _street_frames if is_3d else _shape_frames
    video_count = settings.train if split == "train" else settings.test
    videos = []
    for number in range(video_count):
        seed = [zlib.crc32(split.encode()), number]
        frames = make_frames(seed, settings.size, settings.frames)
        frames = [frame._replace(id=number * settings.frames + frame.number) for frame in frames]
        videos.append(Video(f"scene{number:03d}", frames))
    # MOT's result files can hold neither 3D boxes nor joints.
    layout = "coco" if is_3d or "pose" in config.model.heads else "mot"
    return Dataset(layout, "the generated data", CATEGORIES, videos)


def _street_frames(seed: list[int], size: Sequence[int], frame_count: int) -> list[Frame]:
    street = Street(seed, size)
    return [street.frame(time) for time in range(frame_count)]


def _shape_frames(seed: list[int], size: Sequence[int], frame_count: int) -> list[Frame]:
    height, width = size
    scene = Scene(seed, (height, width), _OBJECT_COUNT_RANGE)
    return [
        Frame(time + 1, partial(_render, scene, time), _visible_objects(scene, time)) for time in range(frame_count)
    ]


def _render(scene: Scene, time: int) -> np.ndarray:
    image, _ = scene.render(time)
    return image


def _visible_objects(scene: Scene, time: int) -> Objects:
    """Returns the box round the visible part of each object, with its joints."""
    _, mask = scene.render(time)
    boxes, ids = [], []
    for object_id, slices in enumerate(find_objects(mask), 1):
        if slices:
            rows, columns = slices
            boxes.append((columns.start, rows.start, columns.stop, rows.stop))
            ids.append(object_id)
    objects = Objects.from_labels(boxes, ids=ids)
    joints = objects["box"][:, None, :2] + _FIGURE * objects.box_sizes[:, None]
    objects["joints"] = np.pad(joints, ((0, 0), (0, 0), (0, 1)), constant_values=_VISIBLE)
    return objects
