"""Clips to train on, frame by frame, and whole videos to score."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import read_frame
from jaxtrain.data.loader import Batching
from jaxtrain.data.motion.clips import Clip, TrainingClips, random_shot
from jaxtrain.data.motion.pairs import BlurPair, list_pairs
from jaxtrain.data.motion.reels import Reel, list_reels


class Recurrent(TrainingClips):
    """For each step: `blurry` (3, H, W, 3) with both neighbours, `sharp`, and a `stamp` one above the last step's."""

    def __init__(self, data: ConfigDict):
        super().__init__(data, data.clip_length)
        self._steps, self.batching = data.clip_length, Batching(steps=data.clip_length)

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        clip, times = self.clip(entry, rng, range(-1, self._steps + 1)), np.arange(self._steps)
        stamps = (rng.integers(2, 2**30) + times).astype(np.int32)
        return {"blurry": clip.blurry[times[:, None] + np.arange(3)], "sharp": clip.sharp[1:-1], "stamp": stamps}


class Video(NamedTuple):
    name: str
    stems: list[str]
    frames: Callable[[], Iterator[Clip]]  # One frame (H, W, 3) at a time.


def held_out(config: ConfigDict) -> list[Video]:
    data, test = config.data, config.test
    if pairs := list_pairs(data, data.split):
        return [Video(pair.name, [file.stem for file in pair.sharp], partial(_read, pair)) for pair in pairs]
    reels, stems = list_reels(data, data.split), [f"{time:05d}" for time in range(test.frames)]
    return [Video(f"clip{number:03d}", stems, partial(_blurred, config, reels, number)) for number in range(test.clips)]


def _read(pair: BlurPair) -> Iterator[Clip]:
    return map(Clip, map(read_frame, pair.blurry), map(read_frame, pair.sharp))


def _blurred(config: ConfigDict, reels: Sequence[Reel], number: int) -> Iterator[Clip]:
    data, test, rng, reel = config.data, config.test, np.random.default_rng(number), number % len(reels)
    start = int(rng.integers(max(0, reels[reel].length - test.frames * data.blur.stride) + 1))
    shot = random_shot(rng, data, reels, (reel, start), test.size, still=False)
    return (Clip(shot.blurry(time, rng, data.blur), shot.sharp(time)) for time in range(test.frames))
