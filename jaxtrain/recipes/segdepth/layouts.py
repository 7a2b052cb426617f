"""Lists the images of Cityscapes, CamVid, Mapillary Vistas, the user's own files, or generated driving scenes."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data import drive
from jaxtrain.data.cache import GIB, ByteCache
from jaxtrain.data.images import (
    PHOTO_SIDE,
    File,
    files_by_stem,
    list_files,
    list_folders,
    list_frames,
    read_frame,
    require_one_size,
)
from jaxtrain.data.masks import VOID
from jaxtrain.data.motion.reels import FrameStore, data_folder, items_in_split, paths_by_relative_name
from jaxtrain.data.numbering import require_images
from jaxtrain.data.text import read_json, read_text
from jaxtrain.data.video_files import VIDEO_SUFFIXES
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.segdepth.mask_files import CITYSCAPES_CLASSES, read_cityscapes_mask, read_mask

_CITYSCAPES_INTRINSICS = (2262.52 / 2048, 2265.30 / 1024, (1096.98 + 0.5) / 2048, (513.137 + 0.5) / 1024)
_CAMVID_CLASSES = [
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
]
_MAPILLARY_SPLITS = {"train": "training", "val": "validation", "test": "testing"}


class ImageRecord(NamedTuple):
    """An image, and what is known about it. Nothing is read until one of its functions is called."""

    name: str
    # Returns RGB uint8 (H, W, 3) at the file's size: the image for 0, and its neighbours in time for -1 and 1.
    read_frame: Callable[[int], np.ndarray]
    read_labels: Callable[[], np.ndarray] | None = None  # Returns uint8 (H, W) class indices, or VOID.
    has_neighbours: bool = False
    # fx, fy, cx and cy as fractions of the width and the height, from the image's corner. Empty if they are unknown.
    intrinsics: tuple[float, ...] = ()
    read_depth: Callable[[], np.ndarray] | None = None

    def without_labels(self) -> Self:
        return self._replace(read_labels=None)


class _Layout(Enum):
    CITYSCAPES = auto()
    CAMVID = auto()
    MAPILLARY = auto()
    CUSTOM = auto()


def list_records(data: ConfigDict, split: str, every_frame: bool = False) -> list[ImageRecord]:
    """Returns a split's images. With `every_frame`, Cityscapes gives all frames of its sequences, labelled or not."""
    if not data.root:
        count = data.generated.train if split == "train" else data.generated.test
        return [_generated_record(tuple(data.size), split, index) for index in range(count)]

    root = data_folder(data)
    match _detect_layout(root):
        case _Layout.CITYSCAPES:
            records = _list_cityscapes(root, split, every_frame)
        case _Layout.CAMVID:
            records = _list_camvid(root, split)
        case _Layout.MAPILLARY:
            records = _list_mapillary(root, split, len(data.classes))
        case _Layout.CUSTOM:
            records = _list_custom(data, root, split)
    if not records:
        error_type = UsageError if split == "train" else NothingToScore
        raise error_type(
            f"data.root={root} has no images for the {split} split. Your own go into images/ and masks/, and videos "
            f"of at least {2 * data.gap + 1} frames into videos/."
        )
    return records


def class_names(data: ConfigDict, required: bool = True) -> list[str]:
    """Returns the data's class names. If their file is missing and they are not `required`, it returns none."""
    if not data.root:
        return drive.CLASSES
    root = data_folder(data)
    match _detect_layout(root):
        case _Layout.CITYSCAPES:
            return list(CITYSCAPES_CLASSES.values())
        case _Layout.CAMVID:
            return _CAMVID_CLASSES
        case _Layout.MAPILLARY:
            path = next(root.glob("config_v1.2.json"), root / "config.json")
            read_names = _read_mapillary_classes
        case _Layout.CUSTOM:
            path = root / "classes.txt"
            read_names = _read_class_list
    if not required and not path.exists():
        return []
    try:
        return read_names(path)
    except (UsageError, KeyError, TypeError) as error:
        raise UsageError(
            f"Cannot read the classes from {path} ({error}). Or pass --config.data.classes=A,B."
        ) from error


def _detect_layout(root: Path) -> _Layout:
    if _cityscapes_tree(root, "leftImg8bit").is_dir():
        return _Layout.CITYSCAPES
    if any(root.glob("*annot")):
        return _Layout.CAMVID
    if any((root / folder / "images").is_dir() for folder in _MAPILLARY_SPLITS.values()):
        return _Layout.MAPILLARY
    return _Layout.CUSTOM


def _frame_reader(files: Sequence[File]) -> Callable[[int], np.ndarray]:
    """Returns `ImageRecord.read_frame` for a single file, or for the middle one of three."""
    middle = len(files) // 2
    return lambda offset: read_frame(files[middle + offset], side=PHOTO_SIDE)


def _list_images(image_folder: Path, mask_folder: Path, mask_reader: Callable[[Path], np.ndarray]) -> list[ImageRecord]:
    """Pairs images with the masks of the same names. An image without a mask is unlabelled."""
    images = files_by_stem(image_folder)
    masks = files_by_stem(mask_folder)
    require_images("masks", masks, images, image_folder)
    records = []
    for name, file in images.items():
        read_labels = partial(mask_reader, masks[name]) if name in masks else None
        records.append(ImageRecord(name, _frame_reader([file]), read_labels))
    return records


def _cityscapes_tree(root: Path, name: str) -> Path:
    """Returns the tree's folder, or that of its downscaled copy if there is one."""
    downscaled = root / f"{name}_small"
    return downscaled if downscaled.is_dir() else root / name


def _list_cityscapes(root: Path, split: str, every_frame: bool) -> list[ImageRecord]:
    sequence_frames = files_by_stem(_cityscapes_tree(root, "leftImg8bit_sequence") / split)
    images = sequence_frames if every_frame else files_by_stem(_cityscapes_tree(root, "leftImg8bit") / split)
    records = []
    for stem, file in images.items():
        name = stem.removesuffix("_leftImg8bit")
        sequence, _, frame_number = name.rpartition("_")
        if not frame_number.isdecimal():
            raise UsageError(f"{file} is not named like Cityscapes' CITY_SEQUENCE_FRAME_leftImg8bit.")
        before = sequence_frames.get(f"{sequence}_{int(frame_number) - 1:06d}_leftImg8bit")
        after = sequence_frames.get(f"{sequence}_{int(frame_number) + 1:06d}_leftImg8bit")
        files = [before, file, after] if before and after else [file]
        mask = root / "gtFine" / split / f"{name}_gtFine_labelIds.png"
        record = ImageRecord(
            name,
            _frame_reader(files),
            read_labels=partial(read_cityscapes_mask, mask) if mask.exists() else None,
            has_neighbours=len(files) == 3,
            intrinsics=_CITYSCAPES_INTRINSICS,
        )
        records.append(record)
    return records


def _list_camvid(root: Path, split: str) -> list[ImageRecord]:
    class_count = len(_CAMVID_CLASSES)
    mask_reader = partial(read_mask, class_count=class_count, ignored=(class_count, VOID))
    return _list_images(root / split, root / f"{split}annot", mask_reader)


def _list_mapillary(root: Path, split: str, class_count: int) -> list[ImageRecord]:
    folder = root / _MAPILLARY_SPLITS.get(split, split)
    mask_folder = folder / "v1.2/labels" if (folder / "v1.2").is_dir() else folder / "labels"
    mask_reader = partial(read_mask, class_count=class_count, ignored=(class_count, VOID))
    return _list_images(folder / "images", mask_folder, mask_reader)


def _read_mapillary_classes(path: Path) -> list[str]:
    return [label["readable"] for label in read_json(path)["labels"][:-1]]  # The last label is "unlabeled".


def _read_class_list(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).strip().splitlines()]


def _list_custom(data: ConfigDict, root: Path, split: str) -> list[ImageRecord]:
    """Lists the user's `images/`, `masks/` and `videos/`, or video alone.

    Unless they are in a folder for each split, `data.val_share` of them is held out.
    """
    has_split_folders = (root / "train").is_dir()
    folder = root / split if has_split_folders else root
    images = _list_images(folder / "images", folder / "masks", partial(read_mask, class_count=len(data.classes)))
    has_subfolders = bool(images) or (folder / "videos").is_dir()
    videos = _find_videos(folder / "videos" if has_subfolders else folder)

    def take_split(records: list[ImageRecord]) -> list[ImageRecord]:
        return items_in_split({record.name: record for record in records}, data, split) if records else []

    if has_split_folders or split == "all":
        return images + _list_video_frames(data, videos)
    if data.classes:  # Segmentation is scored on labels, so only labelled images are held out.
        records = take_split([image for image in images if image.read_labels])
        if split == "train":
            records += [image for image in images if not image.read_labels]
            records += _list_video_frames(data, videos)
        return records
    if len(videos) == 1:  # A single video holds out its end.
        frames = _list_video_frames(data, videos)
        train_count = max(1, len(frames) - math.ceil(data.val_share * len(frames)))
        return frames[:train_count] if split == "train" else frames[train_count:]
    if videos:
        return _list_video_frames(data, items_in_split(paths_by_relative_name(videos, root), data, split))
    return take_split(images)


def _find_videos(path: Path) -> list[Path]:
    """Returns the videos in a folder or, without any, the path itself if it is a video file or a folder of frames."""
    frame_folders = [folder for folder in list_folders(path) if list_frames(folder)]
    if videos := [*frame_folders, *list_files(path, VIDEO_SUFFIXES)]:
        return videos
    return [path] if path.is_file() or list_frames(path) else []


def _list_video_frames(data: ConfigDict, videos: Sequence[Path]) -> list[ImageRecord]:
    """Returns a record for each frame that has neighbours `data.gap` frames before and after it."""
    store = FrameStore(data, data.max_side)
    gap = data.gap
    records = []
    for video in videos:
        frames = store.frames_of(video)
        if frames:
            require_one_size(frames)
        video_name = video.name if video.is_dir() else video.stem
        for time in range(gap, len(frames) - gap):
            reader = _frame_reader([frames[time - gap], frames[time], frames[time + gap]])
            records.append(ImageRecord(f"{video_name}/{frames[time].stem}", reader, has_neighbours=True))
    return records


def _render_view(seed: tuple[int, ...], size: tuple[int, ...], time: int) -> drive.View:
    return drive.Drive(seed, size).render(time)


_cached_view = ByteCache(_render_view, GIB // 2)


def _generated_record(size: tuple[int, ...], split: str, index: int) -> ImageRecord:
    seed = (index, *split.encode())
    view_at = partial(_cached_view, seed, size)
    height, width = size
    return ImageRecord(
        f"{index:04d}",
        read_frame=lambda offset: view_at(offset).image,
        read_labels=lambda: view_at(0).labels,
        has_neighbours=True,
        intrinsics=(drive.FOCAL, drive.FOCAL * width / height, 0.5, 0.5),
        read_depth=lambda: view_at(0).depth,
    )
