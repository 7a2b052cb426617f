"""Folders of blurry frames beside their sharp ones, as DVD and GoPro lay them out."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from jaxtrain.data.images import File, list_folders, list_frames, require_one_size
from jaxtrain.data.motion.reels import data_folder, share_of
from jaxtrain.errors import NothingToScore, UsageError

_FOLDERS = (("input", "gt"), ("blur_gamma", "sharp"), ("blur", "sharp"), ("blurry", "sharp"))
_SPLIT_FOLDERS = {"train": ["train"], "val": ["val", "test"], "test": ["test", "val"]}  # The first that exists.


class BlurPair(NamedTuple):
    name: str
    blurry: Sequence[Path]
    sharp: Sequence[Path]


def require_paired(folders: Sequence[Path], first: Sequence[File], second: Sequence[File]) -> None:
    """Both videos have frames, and those have the same names and one size."""
    if not (first or second):
        raise UsageError(f"{folders[0]} has no frames.")
    names = [{file.stem for file in files} for files in (first, second)]
    for pair in zip_longest(first, second):
        for file, other_names, other in zip(pair, names[::-1], folders[::-1], strict=True):
            if file and file.stem not in other_names:
                raise UsageError(f"{file} has no frame of that name in {other}. Paired videos need the same frames.")
    require_one_size([file for pair in zip(first, second, strict=True) for file in pair])


def _videos(folder: Path, depth: int = 3) -> Iterator[tuple[Path, ...]]:
    """Each one's blurry and sharp folder, or the one of them that it has."""
    inner = {path.name.lower(): path for path in list_folders(folder)}
    if found := [tuple(inner[name] for name in pair if name in inner) for pair in _FOLDERS if inner.keys() & pair]:
        yield max(found, key=len)
    elif depth:
        for path in inner.values():
            yield from _videos(path, depth - 1)


def _whole_pairs(root: Path) -> list[tuple[Path, ...]]:
    """Folders that are called `input` or `sharp`, with no pair anywhere, are ordinary footage."""
    found = list(_videos(root))
    if all(len(video) == 1 and video[0].name.lower() in ("input", "sharp") for video in found):
        return []
    if lone := [video[0] for video in found if len(video) == 1]:
        names = ", ".join(" and ".join(pair) for pair in _FOLDERS)
        raise UsageError(f"{lone[0]} has no counterpart beside it. The folders of a pair are: {names}.")
    return found


def split_folders(root: Path, names: Collection[str], split: str) -> list[str]:
    """Those of a root's folders that hold the split. There are none if it has no splits of its own, or for `all`."""
    starting = {
        start: [name for name in names if re.match(f"{start}(ing|idation)?([_-]|$)", name.lower())]
        for start in _SPLIT_FOLDERS
    }
    if split == "all" or not any(starting.values()):
        return []
    if not (chosen := next(filter(None, map(starting.get, _SPLIT_FOLDERS[split])), [])):
        kind = UsageError if split == "train" else NothingToScore
        raise kind(f"{root} has no pairs in a folder whose name starts with {' or '.join(_SPLIT_FOLDERS[split])}.")
    return chosen


def list_pairs(data: ConfigDict, split: str) -> list[BlurPair]:
    """Checked. There are none if `data.root` is not of pairs."""
    if not data.root or not (found := _whole_pairs(root := data_folder(data))):
        return []
    tops = {video: top for video in found if (top := video[0].relative_to(root).parts[0]).endswith(data.suffix)}
    if not tops:
        raise UsageError(f"No folder of pairs in {root} has a name that ends with data.suffix={data.suffix}.")
    above_videos = {top for video, top in tops.items() if root not in video[0].parents[:2]}
    chosen, pairs = split_folders(root, above_videos, split), []
    named = {video[0].parent.relative_to(root).as_posix(): video for video in tops}
    for folders in [video for video, top in tops.items() if top in chosen] or share_of(named, data, split):
        blurry, sharp = map(list_frames, folders)
        require_paired(folders, blurry, sharp)
        name = folders[0].parent.relative_to(root).as_posix()
        pairs.append(BlurPair(root.resolve().name if name == "." else name, blurry, sharp))
    return pairs
