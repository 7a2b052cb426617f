"""Parallel trees `KIND/VIDEO/FRAME` of shaky frames and, where they exist, stable frames, flow and matches."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import File, list_files, list_folders, require_one_size
from jaxtrain.data.motion.pairs import require_paired, split_folders
from jaxtrain.data.motion.reels import FrameStore, data_folder, share_of
from jaxtrain.data.text import read_text
from jaxtrain.data.video_files import VIDEO_SUFFIXES
from jaxtrain.errors import UsageError, some

# How each tree's name starts.
_KINDS = {
    "shaky": ("unstab", "shaky"),
    "stable": ("stab",),
    "flow": ("flow", "optical_flow"),
    "matches": ("matches", "surf"),
}


class ShakyVideo(NamedTuple):
    name: str
    path: Path  # Of the shaky file or folder.
    shaky: Sequence[File]
    stable: Sequence[File]  # Empty if there is no such tree.
    flow: dict[str, Path]  # By the stem of the frame that it points into.
    matches: dict[str, Path]


def _trees(folder: Path) -> dict[str, Path]:
    trees: dict[str, Path] = {}
    for path in list_folders(folder):
        for kind, starts in _KINDS.items():
            if path.name.lower().startswith(starts) and trees.setdefault(kind, path) != path:
                raise UsageError(f"{path} and {trees[kind].name} could both be the {kind} tree. Move one away.")
    return trees if "shaky" in trees else {}


def _videos(tree: Path) -> dict[str, Path]:
    return {path.name: path for path in list_folders(tree)} | {x.stem: x for x in list_files(tree, VIDEO_SUFFIXES)}


def list_videos(data: ConfigDict, split: str) -> list[ShakyVideo]:
    """Checked. There are none if `data.root` has no shaky tree. With no stable one, every video is in every split."""
    if not data.root:
        return []
    root = data_folder(data)
    if own := _trees(root):
        parts = [own]
    elif tops := {path.name: trees for path in list_folders(root) if (trees := _trees(path))}:
        chosen = split_folders(root, tops, split)
        parts, split = [tops[name] for name in chosen or tops], "all" if chosen else split
    else:
        return []
    found = [(name, path, trees) for trees in parts for name, path in _listed(trees).items()]
    named = {video[1].relative_to(root).as_posix(): video for video in found}
    store = FrameStore(data, data.max_side)
    return [_video(store, root, *x) for x in (share_of(named, data, split) if "stable" in parts[0] else found)]


def _listed(trees: dict[str, Path]) -> dict[str, Path]:
    if not (shaky := _videos(trees["shaky"])):
        raise UsageError(f"{trees['shaky']} holds no video file and no folder of frames.")
    if "stable" in trees and (lone := sorted(shaky.keys() ^ _videos(trees["stable"]).keys())):
        raise UsageError(f"Only one of {trees['shaky']} and {trees['stable']} has the video {some(lone)}.")
    return shaky


def _video(store: FrameStore, root: Path, name: str, path: Path, trees: dict[str, Path]) -> ShakyVideo:
    shaky, stable = store.frames_of(path), list[File]()
    if "stable" in trees:
        stable += store.frames_of(other := _videos(trees["stable"])[name])
        require_paired((path, other), shaky, stable)
    elif not shaky:
        raise UsageError(f"{path} has no frames.")
    else:
        require_one_size(shaky)
    flow, matches = (
        {file.stem: file for file in list_files(trees[kind] / name, (suffix,))} if kind in trees else {}
        for kind, suffix in (("flow", ".npy"), ("matches", ".txt"))
    )
    if strays := (flow | matches).keys() - {file.stem for file in shaky}:
        raise UsageError(f"{(flow | matches)[min(strays)]} is not named after a frame of {path}.")
    return ShakyVideo((trees["shaky"].parent.relative_to(root) / name).as_posix(), path, shaky, stable, flow, matches)


def read_flow(path: Path, size: Sequence[int]) -> np.ndarray:
    """The file has shares of the width and the height, and the result pixels of `size`."""
    try:
        flow = np.load(path).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"Cannot read the flow {path}: {error}") from error
    if flow.ndim != 3 or flow.shape[2] != 2 or not flow.size:
        raise UsageError(f"{path} has the shape {flow.shape}, and flow has (height, width, 2).")
    if not (np.abs(flow) <= 1).all():
        raise UsageError(
            f"{path} has flow of {np.abs(flow).max():.3g}. It must be a share of the width and the height."
        )
    return cv2.resize(flow, size[::-1]) * np.array(size[::-1], np.float32)


def read_matches(path: Path, size: Sequence[int]) -> np.ndarray:
    """(N, 4) in pixels from 0. The file counts from 1."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if cells := re.split(r"\s*[,;]\s*", line) if line.count(",") + line.count(";") >= 3 else line.split():
            try:
                rows.append(np.array(cells, np.float32).reshape(4) - 1)
            except ValueError:
                raise UsageError(
                    f"{path}, line {number}, must be x_shaky y_shaky x_stable y_stable: {line!r:.80}"
                ) from None
            if not ((rows[-1] >= -1) & (rows[-1] <= np.tile(size[::-1], 2))).all():
                raise UsageError(f"{path}, line {number}, has a point outside data.size={list(size)}: {line!r:.80}")
    return np.reshape(rows, (-1, 4))
