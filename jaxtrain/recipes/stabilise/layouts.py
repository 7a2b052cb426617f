"""Lists real shaky videos on disk.

They lie in parallel trees `KIND/VIDEO/FRAME`: one of shaky frames and, optionally, of stable frames, flow and matches.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import File, list_files, list_folders, require_one_size
from jaxtrain.data.motion.pairs import require_paired, split_folders
from jaxtrain.data.motion.reels import FrameStore, data_folder, items_in_split
from jaxtrain.data.text import read_text
from jaxtrain.data.video_files import VIDEO_SUFFIXES
from jaxtrain.errors import UsageError, join_first_few

# A tree's kind is recognised by how its folder's name starts.
_TREE_PREFIXES = {
    "shaky": ("unstab", "shaky"),
    "stable": ("stab",),
    "flow": ("flow", "optical_flow"),
    "matches": ("matches", "surf"),
}
_Trees = dict[str, Path]  # Each tree's folder, by kind.


class ShakyVideo(NamedTuple):
    name: str
    path: Path  # The shaky video's file or folder.
    shaky: Sequence[File]
    stable: Sequence[File]  # Empty if there is no stable tree.
    flow_files: dict[str, Path]  # By the stem of the later frame, which the flow points into.
    match_files: dict[str, Path]  # By the frame's stem.


class _VideoLocation(NamedTuple):
    name: str
    path: Path
    trees: _Trees


def list_videos(data: ConfigDict, split: str) -> list[ShakyVideo]:
    """Returns a split's videos, after checking that their trees agree, or nothing if `data.root` has no shaky tree.

    Without a stable tree nothing can be trained on, so no videos are held out.
    """
    if not data.root:
        return []
    root = data_folder(data)
    tree_sets, split = _find_split_trees(root, split)
    if not tree_sets:
        return []
    locations = [location for trees in tree_sets for location in _locate_videos(trees)]
    if "stable" in tree_sets[0]:
        by_path = {location.path.relative_to(root).as_posix(): location for location in locations}
        locations = items_in_split(by_path, data, split)
    store = FrameStore(data, data.max_side)
    return [_open_video(store, root, location) for location in locations]


def read_flow(path: Path, size: Sequence[int]) -> np.ndarray:
    """Returns flow (H, W, 2) in pixels at `size`, from a `.npy` file in fractions of the width and the height."""
    try:
        flow = np.load(path).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read the flow {path}: {error}") from error
    if flow.ndim != 3 or flow.shape[2] != 2 or not flow.size:
        raise UsageError(f"{path} has the shape {flow.shape}, but flow must have (height, width, 2).")
    if not (np.abs(flow) <= 1).all():
        raise UsageError(
            f"{path} has flow of {np.abs(flow).max():.3g}. It must be a share of the width and the height."
        )
    return cv2.resize(flow, size[::-1]) * np.array(size[::-1], np.float32)


def read_matches(path: Path, size: Sequence[int]) -> np.ndarray:
    """Returns matches (N, 4) in pixels counted from 0, from a text file that counts them from 1."""
    upper_bounds = np.tile(size[::-1], 2)
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = _split_cells(line)
        if not cells:
            continue
        try:
            row = np.array(cells, np.float32).reshape(4) - 1
        except ValueError:
            raise UsageError(
                f"{path}, line {number}, must be x_shaky y_shaky x_stable y_stable: {line!r:.80}"
            ) from None
        if not ((row >= -1) & (row <= upper_bounds)).all():
            raise UsageError(f"{path}, line {number}, has a point outside data.size={list(size)}: {line!r:.80}")
        rows.append(row)
    return np.reshape(rows, (-1, 4))


def _split_cells(line: str) -> list[str]:
    # Fewer than three commas cannot separate four numbers. They may be decimal commas, which must not parse.
    if line.count(",") + line.count(";") >= 3:
        return re.split(r"\s*[,;]\s*", line)
    return line.split()


def _find_split_trees(root: Path, split: str) -> tuple[list[_Trees], str]:
    """Returns the trees in `root` or in its subfolders, and the split that is still to be taken from their videos."""
    if trees := _find_trees(root):
        return [trees], split
    trees_by_folder = {}
    for folder in list_folders(root):
        if trees := _find_trees(folder):
            trees_by_folder[folder.name] = trees
    if not trees_by_folder:
        return [], split
    if split_folder_names := split_folders(root, trees_by_folder, split):
        return [trees_by_folder[name] for name in split_folder_names], "all"
    return list(trees_by_folder.values()), split


def _find_trees(folder: Path) -> _Trees:
    """Returns the trees directly inside a folder, or nothing if none of them is shaky."""
    trees: _Trees = {}
    for path in list_folders(folder):
        for kind, prefixes in _TREE_PREFIXES.items():
            if not path.name.lower().startswith(prefixes):
                continue
            if kind in trees:
                raise UsageError(f"{path} and {trees[kind].name} could both be the {kind} tree. Move one away.")
            trees[kind] = path
    return trees if "shaky" in trees else {}


def _videos_by_name(tree: Path) -> dict[str, Path]:
    folders = {folder.name: folder for folder in list_folders(tree)}
    files = {file.stem: file for file in list_files(tree, VIDEO_SUFFIXES)}
    return folders | files


def _locate_videos(trees: _Trees) -> list[_VideoLocation]:
    shaky = _videos_by_name(trees["shaky"])
    if not shaky:
        raise UsageError(f"{trees['shaky']} holds no video file and no folder of frames.")
    if "stable" in trees:
        unpaired = sorted(shaky.keys() ^ _videos_by_name(trees["stable"]).keys())
        if unpaired:
            raise UsageError(
                f"Only one of {trees['shaky']} and {trees['stable']} has the video {join_first_few(unpaired)}."
            )
    return [_VideoLocation(name, path, trees) for name, path in shaky.items()]


def _open_video(store: FrameStore, root: Path, location: _VideoLocation) -> ShakyVideo:
    name, path, trees = location
    shaky = store.frames_of(path)
    stable: Sequence[File] = []
    if "stable" in trees:
        stable_path = _videos_by_name(trees["stable"])[name]
        stable = store.frames_of(stable_path)
        require_paired((path, stable_path), shaky, stable)
    elif not shaky:
        raise UsageError(f"{path} has no frames.")
    else:
        require_one_size(shaky)

    flow_files = _files_by_stem(trees.get("flow"), name, ".npy")
    match_files = _files_by_stem(trees.get("matches"), name, ".txt")
    annotations = flow_files | match_files
    if stray_stems := annotations.keys() - {frame.stem for frame in shaky}:
        raise UsageError(f"{annotations[min(stray_stems)]} is not named after a frame of {path}.")
    full_name = (trees["shaky"].parent.relative_to(root) / name).as_posix()
    return ShakyVideo(full_name, path, shaky, stable, flow_files, match_files)


def _files_by_stem(tree: Path | None, video_name: str, suffix: str) -> dict[str, Path]:
    if tree is None:
        return {}
    return {file.stem: file for file in list_files(tree / video_name, (suffix,))}
