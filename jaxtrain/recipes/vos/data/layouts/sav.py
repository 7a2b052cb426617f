"""SA-V's two layouts, both with one track of binary masks for each object.

Its objects may overlap, as a hand does its owner. For training they share one mask, with the smaller on top. For
scoring, each is a video of its own, `<video>/<object>`, as in the authors' protocol.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.clip import FrameOfVideo
from jaxtrain.data.images import File, list_folders, list_frames, list_pictures, read_frame
from jaxtrain.data.masks import VOID
from jaxtrain.data.text import read_json
from jaxtrain.data.video_files import VideoFile
from jaxtrain.errors import UsageError, import_extra
from jaxtrain.recipes.vos.data.videos import DrawnMask, Listing, pair_by_name

_FRAMES_PER_MASK = 4
_MANUAL = "_manual.json"
_Track = Mapping[int, Callable[[], np.ndarray]]  # By time, a function that returns the boolean mask (H, W).


def list_sav(folder: Path, merge_objects: bool) -> list[Listing]:
    """Lists `sav_val` or `sav_test`, or `sav_train` or a part of it. Returns nothing for any other folder."""
    videos = [_read_frame_folder(folder, frames) for frames in list_folders(folder / "JPEGImages_24fps")]
    if any(folder.glob(f"*{_MANUAL}")) or any(folder.glob(f"sav_*/*{_MANUAL}")):
        videos += map(_read_video_file, list_pictures(folder, (_MANUAL,)))
    listings = []
    for name, frames, tracks in videos:
        if merge_objects:
            listings.append(_listing(name, frames, list(tracks.values())))
        else:
            listings += (_listing(f"{name}/{key}", frames, [track]) for key, track in tracks.items())
    return listings


def _listing(name: str, frames: Sequence[File], tracks: Sequence[_Track]) -> Listing:
    if len(tracks) >= VOID:
        raise UsageError(f"SA-V's video {name} has {len(tracks)} objects; the limit is {VOID - 1}.")
    times = sorted({time for track in tracks for time in track})
    masks = {time: DrawnMask(f"{name}/{frames[time].stem}.png", partial(_overlay, tracks, time)) for time in times}
    first_visible = next((time for time in times if any(time in x and x[time]().any() for x in tracks)), None)
    return Listing(name, frames, masks, given=[] if first_visible is None else [first_visible])


def _overlay(tracks: Sequence[_Track], time: int) -> np.ndarray:
    regions = {label: track[time]() for label, track in enumerate(tracks, 1) if time in track}
    if len({region.shape for region in regions.values()}) > 1:
        raise UsageError(f"The objects' masks of frame {time} differ in size.")
    labels = np.zeros_like(next(iter(regions.values())), np.uint8)
    for label in sorted(regions, key=lambda label: -np.count_nonzero(regions[label])):
        labels[regions[label]] = label
    return labels


def _read_frame_folder(root: Path, folder: Path) -> tuple[str, Sequence[File], dict[str, _Track]]:
    frames, tracks = list_frames(folder), {}
    mask_root = root / "Annotations_6fps" / folder.name
    for mask_folder in list_folders(mask_root):
        listing = pair_by_name(folder.name, frames, list_frames(mask_folder))
        if listing.unmatched_masks:
            raise UsageError(f"{listing.unmatched_masks[0]} is named after no frame in {folder}.")
        tracks[mask_folder.name] = {time: partial(_read_binary, file) for time, file in listing.masks.items()}
    if not tracks:
        raise UsageError(f"{mask_root} has no folder of an object's masks.")
    return folder.name, frames, dict(tracks)


def _read_binary(file: File) -> np.ndarray:
    return read_frame(file, "L") > 0


def _read_video_file(file: Path) -> tuple[str, Sequence[File], dict[str, _Track]]:
    name = file.name.removesuffix(_MANUAL)
    video = VideoFile(file.with_name(f"{name}.mp4"))
    masklets = _read_masklets(file)
    times = range(0, _FRAMES_PER_MASK * len(masklets), _FRAMES_PER_MASK)
    if times[-1] >= video.length:
        raise UsageError(f"{file} has masks up to frame {times[-1]}, but {video.path} has {video.length} frames.")
    tracks: dict[str, _Track] = {
        f"{index:03d}": {time: partial(_decode, file, time // _FRAMES_PER_MASK, index) for time in times}
        for index in range(len(masklets[0]))
    }
    return name, [FrameOfVideo(video, time) for time in range(video.length)], tracks


@lru_cache(16)
def _read_masklets(file: Path) -> list[list[Any]]:
    """Returns the RLE of each object in each labelled frame."""
    content = read_json(file)
    masklets = content.get("masklet") if isinstance(content, dict) else None
    if not (masklets and all(isinstance(frame, list) and len(frame) == len(masklets[0]) for frame in masklets)):
        raise UsageError(f"{file} is not in SA-V's format, whose `masklet` lists every object in each labelled frame.")
    return masklets


def _decode(file: Path, frame: int, index: int) -> np.ndarray:
    coco_mask = import_extra("pycocotools.mask", "detect", "Reading SA-V's masks")
    try:
        return coco_mask.decode(_read_masklets(file)[frame][index]) > 0
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{file}, masklet[{frame}][{index}], is not an RLE mask ({error!r}).") from error
