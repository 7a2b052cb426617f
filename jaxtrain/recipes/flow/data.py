"""Samples of two frames, the current one first: `sharp` and `blurry` uint8 (2, H, W, 3), and `flow` (H, W, 2)."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.flow_files import read_flo
from jaxtrain.data.images import list_folders, read_frame, require_one_size
from jaxtrain.data.motion.clips import TrainingClips, cropped, random_shot, rendered
from jaxtrain.data.motion.pairs import list_pairs
from jaxtrain.data.motion.reels import Reel, Starts, data_folder, list_reels, reel_of
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.flow.model import is_student

Sample = dict[str, np.ndarray]
_TRUE_FLOW = "other-gt-flow"


class Case(NamedTuple):
    name: str
    read: Callable[[], Sample]


def _middlebury(data: ConfigDict) -> list[Path]:
    return list_folders(data_folder(data) / _TRUE_FLOW) if data.root else []


def _sharp_reels(data: ConfigDict, split: str) -> list[Reel]:
    return [reel_of(pair.name, pair.sharp, data.max_side) for pair in list_pairs(data, split)] or list_reels(
        data, split
    )


class _ExactFlow:
    """Motion over any one frame."""

    def __init__(self, data: ConfigDict):
        self._data, self._reels = data, _sharp_reels(data, "train")
        self._frames = Starts([reel.length for reel in self._reels])

    def __len__(self) -> int:
        return len(self._frames)

    def example(self, entry: int, rng: np.random.Generator) -> Sample:
        data = self._data
        shot = random_shot(rng, data, self._reels, self._frames[entry], (data.crop,) * 2, still=True)
        return {"sharp": np.stack([shot.sharp(data.gap), shot.sharp(0)]), "flow": shot.flow(data.gap, 0)}


class _BlurryPairs(TrainingClips):
    def example(self, entry: int, rng: np.random.Generator) -> Sample:
        return self.clip(entry, rng, (self._data.gap, 0))._asdict()


def training_source(config: ConfigDict) -> _ExactFlow | _BlurryPairs:
    if _middlebury(config.data):
        raise UsageError(f"data.root={config.data.root} is Middlebury's, which serves --mode=eval only.")
    return _BlurryPairs(config.data, config.data.gap + 1) if is_student(config) else _ExactFlow(config.data)


def held_out(config: ConfigDict) -> list[Case]:
    """Middlebury has no blur, and a student's paired videos have no true flow."""
    data, count = config.data, config.test.pairs
    if folders := _middlebury(data):
        return [Case(folder.name, partial(_read_middlebury, folder)) for folder in folders]
    if not (is_student(config) and (pairs := list_pairs(data, data.split))):
        reels = _sharp_reels(data, data.split)
        count = count or sum(reel.length for reel in reels)
        return [Case(f"{number:05d}", partial(_synthetic, config, reels, number)) for number in range(count)]

    def centred(video: int, start: int) -> Sample:
        return cropped(pairs[video], (start + data.gap, start), data.crop, np.full(2, 0.5))._asdict()

    if not (starts := Starts([max(0, len(pair.sharp) - data.gap) for pair in pairs])):
        raise NothingToScore(f"No video in data.split={data.split} has two frames data.gap={data.gap} apart.")
    spread = np.linspace(0, len(starts), min(count or len(starts), len(starts)), endpoint=False, dtype=int)
    places = [starts[entry] for entry in spread]
    return [Case(f"{pairs[v].name}/{pairs[v].sharp[t + data.gap].stem}", partial(centred, v, t)) for v, t in places]


def _synthetic(config: ConfigDict, reels: list[Reel], number: int) -> Sample:
    data, rng, reel = config.data, np.random.default_rng(number), number % len(reels)
    shot = random_shot(rng, data, reels, (reel, int(rng.integers(reels[reel].length))), config.test.size, still=True)
    return rendered(shot, (data.gap, 0), rng, data.blur)._asdict() | {"flow": shot.flow(data.gap, 0)}


def _read_middlebury(folder: Path) -> Sample:
    files = [folder.parent.parent / "other-data" / folder.name / f"frame{number}.png" for number in (10, 11)]
    require_one_size(files)
    sharp = np.stack([*map(read_frame, files)])
    return {"sharp": sharp, "flow": read_sized_flow(folder / "flow10.flo", sharp)}


def read_sized_flow(path: Path, frames: np.ndarray) -> np.ndarray:
    if (flow := read_flo(path)).shape[:2] != frames.shape[1:3]:
        found, expected = (f"{shape[1]}x{shape[0]}" for shape in (flow.shape, frames.shape[1:]))
        raise UsageError(f"{path} has {found} pixels, but its frames have {expected}.")
    return flow
