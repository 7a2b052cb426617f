"""Clips of blurry frames with their sharp ones: cut from pairs, or made from photographs and footage."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import read_frame
from jaxtrain.data.motion.pairs import BlurPair, list_pairs
from jaxtrain.data.motion.reels import Reel, Starts, list_reels, long_enough
from jaxtrain.data.motion.shots import Shot, backdrop_of


class Clip(NamedTuple):
    """RGB uint8 (T, H, W, 3)."""

    blurry: np.ndarray
    sharp: np.ndarray


def random_shot(
    rng: np.random.Generator,
    data: ConfigDict,
    reels: Sequence[Reel],
    place: tuple[int, int],
    size: Sequence[int],
    still: bool,
) -> Shot:
    """From the reel and frame that `place` numbers. Unless it is held `still`, footage plays on."""
    reel, start = reels[place[0]], place[1]
    stride = 0 if still or data.stills or reel.length == 1 else data.blur.stride
    return Shot(rng, backdrop_of(reel, start, rng.uniform(*data.scale)), reels, size, data.motion, stride)


def rendered(shot: Shot, times: Sequence[int], rng: np.random.Generator, blur: ConfigDict) -> Clip:
    return Clip(np.stack([shot.blurry(time, rng, blur) for time in times]), np.stack([*map(shot.sharp, times)]))


def cropped(pair: BlurPair, times: Sequence[int], side: int, where: np.ndarray) -> Clip:
    """`where` (2,) is the share of the room that lies above the crop and to its left. Small frames are mirrored."""

    def crop(frame: np.ndarray) -> np.ndarray:
        top, left = (where * (np.maximum(np.subtract(frame.shape[:2], side), 0) + 1)).astype(int)
        part = frame[top : top + side, left : left + side]
        return np.pad(part, [(0, side - len(part)), (0, side - part.shape[1]), (0, 0)], "symmetric")

    times = np.clip(times, 0, len(pair.sharp) - 1).tolist()
    return Clip(*(np.stack([crop(read_frame(files[time])) for time in times]) for files in (pair.blurry, pair.sharp)))


class TrainingClips:
    """An entry is a frame where a clip of `length` can start, or a photograph."""

    def __init__(self, data: ConfigDict, length: int):
        self._data, self._pairs = data, list_pairs(data, "train")
        self._reels = [] if self._pairs else list_reels(data, "train")
        if self._pairs:
            lengths, needed = [(pair.name, len(pair.sharp)) for pair in self._pairs], length
        else:
            needed = 1 if data.stills else (length - 1) * data.blur.stride + 1
            lengths = [(reel.name, needed if reel.length == 1 else reel.length) for reel in self._reels]
        usable, self._names = long_enough(lengths, needed), [name for name, _ in lengths]
        self._starts = Starts([(frames - needed + 1) * fits for (_, frames), fits in zip(lengths, usable, strict=True)])

    def __len__(self) -> int:
        return len(self._starts)

    def name(self, entry: int) -> str:
        video, start = self._starts[entry]
        return f"{self._names[video]} from frame {start}"

    def clip(self, entry: int, rng: np.random.Generator, times: Sequence[int]) -> Clip:
        """The frames so long after the start, all with one crop, flip and direction of time."""
        data, (video, start) = self._data, self._starts[entry]
        times = times[::-1] if rng.random() < data.reverse else times
        if self._pairs:
            clip = cropped(self._pairs[video], [start + time for time in times], data.crop, rng.random(2))
        else:
            shot = random_shot(rng, data, self._reels, (video, start), (data.crop,) * 2, still=False)
            clip = rendered(shot, times, rng, data.blur)
        return Clip(*(frames[:, :, ::-1] for frames in clip)) if rng.random() < data.flip else clip
