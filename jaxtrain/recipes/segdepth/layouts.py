"""Cityscapes, CamVid, Mapillary Vistas, the user's own files and generated drives, each as a list of stills."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data import drive
from jaxtrain.data.cache import GIB, ByteCache
from jaxtrain.data.images import (
    PHOTO_SIDE,
    File,
    by_stem,
    list_files,
    list_folders,
    list_frames,
    read_frame,
    read_image,
    require_one_size,
)
from jaxtrain.data.masks import VOID
from jaxtrain.data.motion.reels import FrameStore, by_name, data_folder, share_of
from jaxtrain.data.text import read_json, read_text
from jaxtrain.data.video_files import VIDEO_SUFFIXES
from jaxtrain.errors import NothingToScore, UsageError

_CITYSCAPES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"},
    **{20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"},
    **{27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"},
}
_CITYSCAPES_LENS = (2262.52 / 2048, 2265.30 / 1024, (1096.98 + 0.5) / 2048, (513.137 + 0.5) / 1024)
_CAMVID = ["sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist"]
_MAPILLARY_SPLITS = {"train": "training", "val": "validation", "test": "testing"}
_CLASS_LIST = "classes.txt"


class Still(NamedTuple):
    name: str
    frame: Callable[[int], np.ndarray]  # RGB uint8 at its own size, for -1, 0 or 1 frames later.
    labels: Callable[[], np.ndarray] | None = None  # uint8 (H, W): classes, or VOID.
    has_neighbours: bool = False
    lens: tuple[float, ...] = ()  # fx, fy, cx, cy as shares of the width and the height, from the image's corner.
    depth: Callable[[], np.ndarray] | None = None


def _label_values(file: Path) -> np.ndarray:
    image = read_image(file, PHOTO_SIDE)
    if image.mode in ("P", "L", "I;16", "1"):
        return np.asarray(image).astype(np.uint16)
    values = np.asarray(image.convert("RGB"))
    if (values != values[..., :1]).any():
        raise UsageError(f"The mask {file} is in colour. Save it as a grey or palette PNG of class numbers.")
    return values[..., 0]


def read_labels(file: Path, classes: int, ignored: Sequence[int] = (VOID,)) -> np.ndarray:
    values = _label_values(file)
    void = np.isin(values, ignored)
    if (strays := values[~void & (values >= classes)]).size:
        raise UsageError(
            f"The mask {file} holds the value {strays[0]}, but the classes go from 0 to {classes - 1}, "
            f"and {ignored[0]} is ignored. Mend it, or list more classes."
        )
    return np.where(void, VOID, values).astype(np.uint8)


def _cityscapes_labels(file: Path) -> np.ndarray:
    table = np.full(2**16, VOID, np.uint8)
    table[list(_CITYSCAPES)] = range(len(_CITYSCAPES))
    return table[_label_values(file)]


def _frames(*files: File) -> Callable[[int], np.ndarray]:
    """Of one file, or of three in a row."""
    return lambda time: read_frame(files[len(files) // 2 + time], side=PHOTO_SIDE)


def _tree(root: Path, name: str) -> Path:
    return next((path for path in (root / f"{name}_small", root / name) if path.is_dir()), root / name)


def _cityscapes(data: ConfigDict, root: Path, split: str, every_frame: bool) -> Iterator[Still]:
    sequence = by_stem(_tree(root, "leftImg8bit_sequence") / split)
    for name, file in (sequence if every_frame else by_stem(_tree(root, "leftImg8bit") / split)).items():
        name = name.removesuffix("_leftImg8bit")
        start, _, number = name.rpartition("_")
        if not number.isdecimal():
            raise UsageError(f"{file} is not named like Cityscapes' CITY_SEQUENCE_FRAME_leftImg8bit.")
        before, after = (sequence.get(f"{start}_{int(number) + step:06d}_leftImg8bit") for step in (-1, 1))
        mask = root / "gtFine" / split / f"{name}_gtFine_labelIds.png"
        labels = partial(_cityscapes_labels, mask) if mask.exists() else None
        files = (before, file, after) if before and after else (file,)
        yield Still(name, _frames(*files), labels, len(files) == 3, _CITYSCAPES_LENS)


def _with_masks(images: Path, masks: Path, read: Callable[[Path], np.ndarray]) -> Iterator[Still]:
    """An image without a mask is unlabelled."""
    files, labels = by_stem(images), by_stem(masks)
    if strays := labels.keys() - files.keys():
        raise UsageError(f"The mask {labels[min(strays)]} is not named after an image in {images}.")
    for name, file in files.items():
        yield Still(name, _frames(file), partial(read, labels[name]) if name in labels else None)


def _camvid(data: ConfigDict, root: Path, split: str, every_frame: bool) -> Iterator[Still]:
    read = partial(read_labels, classes=len(_CAMVID), ignored=(len(_CAMVID), VOID))
    return _with_masks(root / split, root / f"{split}annot", read)


def _mapillary(data: ConfigDict, root: Path, split: str, every_frame: bool) -> Iterator[Still]:
    folder, count = root / _MAPILLARY_SPLITS.get(split, split), len(data.classes)
    masks = folder / ("v1.2/labels" if (folder / "v1.2").is_dir() else "labels")
    return _with_masks(folder / "images", masks, partial(read_labels, classes=count, ignored=(count, VOID)))


def _videos(folder: Path) -> list[Path]:
    """A video file, the videos in a folder or, without any, that folder's own frames."""
    inner = [*filter(list_frames, list_folders(folder)), *list_files(folder, VIDEO_SUFFIXES)]
    return inner or ([folder] if folder.is_file() or list_frames(folder) else [])


def _stills_of(data: ConfigDict, store: FrameStore, path: Path) -> list[Still]:
    frames, name, gap = store.frames_of(path), path.name if path.is_dir() else path.stem, data.gap
    if frames:
        require_one_size(frames)
    triples = zip(frames, frames[gap:], frames[2 * gap :], strict=False)
    return [Still(f"{name}/{files[1].stem}", _frames(*files), None, True) for files in triples]


def _own(data: ConfigDict, root: Path, split: str, every_frame: bool) -> Iterator[Still]:
    """`images`, `masks` and `videos`, in a folder for each split or else split here; or nothing but video."""
    folder, store = root / split if (root / "train").is_dir() else root, FrameStore(data, data.max_side)
    stills = list(_with_masks(folder / "images", folder / "masks", partial(read_labels, classes=len(data.classes))))
    videos, whole = _videos(folder / "videos" if stills or (folder / "videos").is_dir() else folder), split == "all"
    if folder != root or whole:
        yield from chain(stills, *(_stills_of(data, store, path) for path in videos))
    elif data.classes:  # Only labelled images are worth holding out.
        labelled, others = ([still for still in stills if bool(still.labels) == kind] for kind in (True, False))
        yield from labelled and share_of({still.name: still for still in labelled}, data, split)
        yield from chain(others, *(_stills_of(data, store, path) for path in videos)) if split == "train" else ()
    elif len(videos) == 1:
        frames = _stills_of(data, store, videos[0])
        end = max(1, len(frames) - math.ceil(data.val_share * len(frames)))
        yield from frames[:end] if split == "train" else frames[end:]
    elif videos:
        yield from chain(*(_stills_of(data, store, x) for x in share_of(by_name(videos, root), data, split)))
    else:
        yield from share_of({still.name: still for still in stills}, data, split) if stills else ()


def _render(seed: tuple[int, ...], size: tuple[int, ...], time: int) -> drive.View:
    return drive.Drive(seed, size).render(time)


_view = ByteCache(_render, GIB // 2)


def _generated(data: ConfigDict, split: str, number: int) -> Still:
    view = partial(_view, (number, *split.encode()), tuple(data.size))
    lens = drive.FOCAL, drive.FOCAL * data.size[1] / data.size[0], 0.5, 0.5
    return Still(
        f"{number:04d}", lambda time: view(time).image, lambda: view(0).labels, True, lens, lambda: view(0).depth
    )


def _layout(root: Path) -> Callable[[ConfigDict, Path, str, bool], Iterator[Still]]:
    if _tree(root, "leftImg8bit").is_dir():
        return _cityscapes
    if any(root.glob("*annot")):
        return _camvid
    return _mapillary if any((root / name / "images").is_dir() for name in _MAPILLARY_SPLITS.values()) else _own


def list_stills(data: ConfigDict, split: str, every_frame: bool = False) -> list[Still]:
    if not data.root:
        return [
            _generated(data, split, n) for n in range(data.generated.train if split == "train" else data.generated.test)
        ]
    if not (stills := list(_layout(root := data_folder(data))(data, root, split, every_frame))):
        raise (UsageError if split == "train" else NothingToScore)(
            f"data.root={root} has no images for the {split} split. Your own go into images/ and masks/, and videos "
            f"of at least {2 * data.gap + 1} frames into videos/."
        )
    return stills


def class_names(data: ConfigDict, required: bool = True) -> list[str]:
    if not data.root:
        return drive.CLASSES
    layout = _layout(root := data_folder(data))
    if layout in (_cityscapes, _camvid):
        return _CAMVID if layout is _camvid else list(_CITYSCAPES.values())
    path = root / _CLASS_LIST if layout is _own else next(root.glob("config_v1.2.json"), root / "config.json")
    if not (required or path.exists()):
        return []
    try:
        if layout is _own:
            return [line.strip() for line in read_text(path).strip().splitlines()]
        return [label["readable"] for label in read_json(path)["labels"][:-1]]  # The last is "unlabeled".
    except (UsageError, KeyError, TypeError) as error:
        raise UsageError(
            f"Cannot read the classes from {path} ({error}). Or pass --config.data.classes=A,B."
        ) from error
