"""Paired videos: a folder of blurry frames beside a folder of sharp ones, as in the DVD and GoPro data sets."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from jaxtrain.data.image_stacks import with_shared_range
from jaxtrain.data.images import File, list_folders, list_frames, require_one_size
from jaxtrain.data.motion.reels import data_folder, items_in_split
from jaxtrain.errors import NothingToScore, UsageError

_FOLDER_NAMES = (("input", "gt"), ("blur_gamma", "sharp"), ("blur", "sharp"), ("blurry", "sharp"))
_ORDINARY_NAMES = ("input", "sharp")  # Without a counterpart anywhere, folders of these names hold unpaired video.
# A split is in the folders whose names have the first of these prefixes that occurs.
_SPLIT_PREFIXES = {"train": ["train"], "val": ["val", "test"], "test": ["test", "val"]}


class BlurPair(NamedTuple):
    """The frames of one video, blurry and sharp."""

    name: str
    blurry: Sequence[File]
    sharp: Sequence[File]


def require_paired(folders: Sequence[Path], first: Sequence[File], second: Sequence[File]) -> None:
    """Raises `UsageError` unless the two videos in `folders` have frames, with the same names and all of one size."""
    if not (first or second):
        raise UsageError(f"{folders[0]} has no frames.")
    first_stems = {file.stem for file in first}
    second_stems = {file.stem for file in second}
    for first_file, second_file in zip_longest(first, second):
        if first_file and first_file.stem not in second_stems:
            raise _unpaired_frame_error(first_file, folders[1])
        if second_file and second_file.stem not in first_stems:
            raise _unpaired_frame_error(second_file, folders[0])
    require_one_size([file for pair in zip(first, second, strict=True) for file in pair])


def _unpaired_frame_error(file: File, other_folder: Path) -> UsageError:
    return UsageError(f"{file} has no frame of that name in {other_folder}. Paired videos need the same frames.")


def _walk_videos(folder: Path, max_depth: int = 3) -> Iterator[tuple[Path, ...]]:
    """Yields each video's blurry and sharp folders, or only one of them if the other is missing."""
    subfolders = {path.name.lower(): path for path in list_folders(folder)}
    matches = [tuple(subfolders[name] for name in names if name in subfolders) for names in _FOLDER_NAMES]
    if best_match := max(matches, key=len):
        yield best_match
    elif max_depth:
        for subfolder in subfolders.values():
            yield from _walk_videos(subfolder, max_depth - 1)


def _find_folder_pairs(root: Path) -> list[tuple[Path, ...]]:
    """Returns each video's blurry and sharp folders, or nothing if `root` holds no paired data."""
    videos = list(_walk_videos(root))
    unpaired = [folders[0] for folders in videos if len(folders) == 1]
    if len(unpaired) == len(videos) and all(folder.name.lower() in _ORDINARY_NAMES for folder in unpaired):
        return []
    if unpaired:
        names = ", ".join(" and ".join(pair) for pair in _FOLDER_NAMES)
        raise UsageError(f"{unpaired[0]} has no counterpart beside it. The folders of a pair are: {names}.")
    return videos


def split_folders(root: Path, names: Collection[str], split: str) -> list[str]:
    """Returns the folder names that hold a split. There are none for `all`, or if no name is that of a split."""
    names_by_prefix = {
        prefix: [name for name in names if re.match(f"{prefix}(ing|idation)?([_-]|$)", name.lower())]
        for prefix in _SPLIT_PREFIXES
    }
    if split == "all" or not any(names_by_prefix.values()):
        return []
    for prefix in _SPLIT_PREFIXES[split]:
        if names_by_prefix[prefix]:
            return names_by_prefix[prefix]
    error = UsageError if split == "train" else NothingToScore
    raise error(f"{root} has no pairs in a folder whose name starts with {' or '.join(_SPLIT_PREFIXES[split])}.")


def list_pairs(data: ConfigDict, split: str) -> list[BlurPair]:
    """Returns a split's paired videos, validated, or nothing if `data.root` holds no paired data."""
    if not data.root:
        return []
    root = data_folder(data)
    videos = _find_folder_pairs(root)
    if not videos:
        return []
    pairs = []
    for folders in _select_split(videos, root, data, split):
        blurry, sharp = map(list_frames, folders)
        require_paired(folders, blurry, sharp)
        frames = with_shared_range([*blurry, *sharp])
        name = _video_path(folders, root)
        pairs.append(
            BlurPair(root.resolve().name if name == "." else name, frames[: len(blurry)], frames[len(blurry) :])
        )
    return pairs


def _video_path(folders: tuple[Path, ...], root: Path) -> str:
    return folders[0].parent.relative_to(root).as_posix()


def _select_split(videos: list[tuple[Path, ...]], root: Path, data: ConfigDict, split: str) -> list[tuple[Path, ...]]:
    """Selects videos by `data.suffix` and by their split folders or, if there are none, by `data.val_share`."""

    def top_folder(folders: tuple[Path, ...]) -> str:
        return folders[0].relative_to(root).parts[0]

    videos = [folders for folders in videos if top_folder(folders).endswith(data.suffix)]
    if not videos:
        raise UsageError(f"No folder of pairs in {root} has a name that ends with data.suffix={data.suffix}.")
    # A top folder that is itself a video is no split, even if it is called `train`.
    candidates = {top_folder(folders) for folders in videos if root not in folders[0].parents[:2]}
    if selected := split_folders(root, candidates, split):
        return [folders for folders in videos if top_folder(folders) in selected]
    return items_in_split({_video_path(folders, root): folders for folders in videos}, data, split)
