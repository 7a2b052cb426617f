"""The records that every layout is read into."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxtrain.data.boxes.listing import image_ids
from jaxtrain.data.image_stacks import with_shared_range
from jaxtrain.data.images import File, list_frames, read_frame
from jaxtrain.errors import UsageError
from jaxtrain.recipes.track.objects import Objects

Item = TypeVar("Item")
TRAIN_HALF = "train_half"
VAL_HALF = "val_half"
HALF_SPLITS = (TRAIN_HALF, VAL_HALF)


class Frame(NamedTuple):
    number: int  # Its number in its video. Numbers may have gaps.
    file: File | Callable[[], np.ndarray]  # The image's file, or a function that renders it.
    objects: Objects  # The labels that training uses.
    id: int | str = 0  # The image's id in COCO files.
    calib: np.ndarray | None = None  # The camera matrix, (3, 4).
    radar: np.ndarray | None = None  # (N, 5) as x, y, z, vx, vz.
    public_centres: np.ndarray | None = None  # (N, 2): the benchmark's detections, if `test.public` is set.
    # All rows of the label file, without their frame number, for a benchmark that filters them by its own rules.
    raw_labels: Sequence[Sequence[Any]] = ()
    nuscenes_info: Mapping[str, Any] = {}  # The `sample_token` and `trans_matrix` that a submission needs.

    def read(self) -> np.ndarray:
        """Returns the image as RGB uint8 (H, W, 3)."""
        return self.file() if callable(self.file) else read_frame(self.file)

    def __str__(self) -> str:
        return str(self.id if callable(self.file) else self.file)


class Video(NamedTuple):
    name: str
    frames: list[Frame]  # In order. A still image is a video of one frame.


class Dataset(NamedTuple):
    """One split. Objects' labels are indices into `categories` until `with_model_classes` makes them the model's."""

    layout: str  # One of mot, kitti, kitti_object, crowdhuman, coco and nuscenes.
    origin: str  # What messages call the data.
    categories: dict[int, str]  # Names by id.
    videos: list[Video]
    labels: Sequence[int] = ()  # The model's label for each category, which `with_model_classes` sets.

    @property
    def frames(self) -> list[Frame]:
        return [frame for video in self.videos for frame in video.frames]

    @property
    def has_videos(self) -> bool:
        return self.layout in ("mot", "kitti") or any(len(video.frames) > 1 for video in self.videos)


Results = list[list[Objects]]  # The predictions for each frame of each video.


def list_numbered_images(folder: Path, is_video: bool = True) -> dict[int, File]:
    """Returns a folder's frames by number. That is a file's name if all names are numbers, and else counts from 1."""
    files = list_frames(folder)
    if not files:
        raise UsageError(f"{folder} holds no frames.")
    return dict(
        zip(image_ids([file.stem for file in files]), with_shared_range(files) if is_video else files, strict=True)
    )


def select_half(items: Mapping[int, Item], split: str, train_count: int) -> dict[int, Item]:
    """Returns the first `train_count` items for `train_half`, the rest for `val_half`, and all for any other split."""
    pairs = list(items.items())
    if split == TRAIN_HALF:
        return dict(pairs[:train_count])
    if split == VAL_HALF:
        return dict(pairs[train_count:])
    return dict(pairs)
