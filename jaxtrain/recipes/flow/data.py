"""Pairs of frames for training and evaluation.

A sample has `sharp` frames and, where its source provides them, `blurry` frames and the ground-truth `flow` (H, W, 2).
Frames are uint8 (2, H, W, 3): the current frame, and then the previous one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.flow_files import read_flo
from jaxtrain.data.images import list_folders, read_frame, require_one_size
from jaxtrain.data.motion.clips import TrainingClips, random_shot, read_cropped_clip, render_clip
from jaxtrain.data.motion.pairs import BlurPair, list_pairs
from jaxtrain.data.motion.reels import ClipStarts, SourceVideo, data_folder, list_source_videos, source_video_from_files
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.flow.model import is_student

Sample = dict[str, np.ndarray]
_MIDDLEBURY_FLOW = "other-gt-flow"
_MIDDLEBURY_FRAMES = "other-data"


class TeacherSource:
    """Sharp pairs with exact flow, made by moving a synthetic camera over one frame or photograph."""

    def __init__(self, data: ConfigDict):
        self._data = data
        self._gap = data.gap
        self._size = (data.crop, data.crop)
        self._reels = _list_sharp_reels(data, "train")
        self._starts = ClipStarts([reel.length for reel in self._reels])

    def __len__(self) -> int:
        return len(self._starts)

    def example(self, entry: int, rng: np.random.Generator) -> Sample:
        shot = random_shot(rng, self._data, self._reels, self._starts[entry], self._size, still=True)
        return {"sharp": np.stack([shot.sharp(self._gap), shot.sharp(0)]), "flow": shot.flow(self._gap, 0)}


class StudentSource(TrainingClips):
    """Blurry pairs with their sharp frames, and no ground-truth flow."""

    def __init__(self, data: ConfigDict):
        super().__init__(data, data.gap + 1)
        self._pair_times = (data.gap, 0)

    def example(self, entry: int, rng: np.random.Generator) -> Sample:
        return self.clip(entry, rng, self._pair_times)._asdict()


def training_source(config: ConfigDict) -> TeacherSource | StudentSource:
    if _list_middlebury_scenes(config.data):
        raise UsageError(f"data.root={config.data.root} is Middlebury's, which serves --mode=eval only.")
    return StudentSource(config.data) if is_student(config) else TeacherSource(config.data)


class HeldOutPair(NamedTuple):
    name: str
    read: Callable[[], Sample]


def list_held_out_pairs(config: ConfigDict) -> list[HeldOutPair]:
    """Returns the pairs to score: Middlebury's, crops of a student's paired videos, or synthetic ones.

    Middlebury has no blurry frames, and paired videos have no ground-truth flow.
    """
    data = config.data
    if scenes := _list_middlebury_scenes(data):
        return [HeldOutPair(scene.name, partial(_read_middlebury_scene, scene)) for scene in scenes]
    videos = list_pairs(data, data.split) if is_student(config) else []
    if videos:
        return _list_video_pairs(data, videos, config.test.pairs)
    return _list_synthetic_pairs(data, config.test.size, config.test.pairs)


def read_flow_for_frames(path: Path, frames: np.ndarray) -> np.ndarray:
    """Reads a `.flo` file (H, W, 2), and checks that it has the size of the frames (2, H, W, 3)."""
    flow = read_flo(path)
    height, width = frames.shape[1:3]
    if flow.shape[:2] != (height, width):
        raise UsageError(f"{path} has {flow.shape[1]}x{flow.shape[0]} pixels, but its frames have {width}x{height}.")
    return flow


def _list_sharp_reels(data: ConfigDict, split: str) -> list[SourceVideo]:
    """Returns the sharp halves of paired videos or, without those, the split's photographs and videos."""
    if videos := list_pairs(data, split):
        return [source_video_from_files(video.name, video.sharp, data.max_side) for video in videos]
    return list_source_videos(data, split)


def _list_video_pairs(data: ConfigDict, videos: Sequence[BlurPair], limit: int) -> list[HeldOutPair]:
    """Returns centre crops of up to `limit` pairs, evenly spaced over the videos. A limit of 0 takes all."""
    starts = ClipStarts([max(0, len(video.sharp) - data.gap) for video in videos])
    if not starts:
        raise NothingToScore(f"No video in data.split={data.split} has two frames data.gap={data.gap} apart.")
    count = min(limit or len(starts), len(starts))
    pairs = []
    for entry in np.linspace(0, len(starts), count, endpoint=False, dtype=int):
        video_index, previous = starts[entry]
        video = videos[video_index]
        current = previous + data.gap
        name = f"{video.name}/{video.sharp[current].stem}"
        pairs.append(HeldOutPair(name, partial(_read_centre_crop, video, (current, previous), data.crop)))
    return pairs


def _read_centre_crop(video: BlurPair, times: tuple[int, int], side: int) -> Sample:
    return read_cropped_clip(video, times, side, np.full(2, 0.5))._asdict()


def _list_synthetic_pairs(data: ConfigDict, size: Sequence[int], count: int) -> list[HeldOutPair]:
    reels = _list_sharp_reels(data, data.split)
    count = count or sum(reel.length for reel in reels)
    return [HeldOutPair(f"{index:05d}", partial(_render_pair, data, size, reels, index)) for index in range(count)]


def _render_pair(data: ConfigDict, size: Sequence[int], reels: Sequence[SourceVideo], index: int) -> Sample:
    """Renders a synthetic held-out pair. Its index is its seed, so every evaluation sees the same one."""
    rng = np.random.default_rng(index)
    reel_index = index % len(reels)
    start = int(rng.integers(reels[reel_index].length))
    shot = random_shot(rng, data, reels, (reel_index, start), size, still=True)
    clip = render_clip(shot, (data.gap, 0), rng, data.blur)
    return {"blurry": clip.blurry, "sharp": clip.sharp, "flow": shot.flow(data.gap, 0)}


def _list_middlebury_scenes(data: ConfigDict) -> list[Path]:
    """Returns each scene's folder of ground-truth flow, or nothing if `data.root` is not Middlebury."""
    return list_folders(data_folder(data) / _MIDDLEBURY_FLOW) if data.root else []


def _read_middlebury_scene(flow_folder: Path) -> Sample:
    frame_folder = flow_folder.parent.parent / _MIDDLEBURY_FRAMES / flow_folder.name
    files = [frame_folder / "frame10.png", frame_folder / "frame11.png"]
    require_one_size(files)
    sharp = np.stack([read_frame(file) for file in files])
    return {"sharp": sharp, "flow": read_flow_for_frames(flow_folder / "flow10.flo", sharp)}
