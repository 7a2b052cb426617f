"""Training clips, which the engine feeds one frame per step, and whole videos for evaluation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import read_frame
from jaxtrain.data.loader import Batching
from jaxtrain.data.motion.clips import Clip, TrainingClips, random_shot
from jaxtrain.data.motion.pairs import BlurPair, list_pairs
from jaxtrain.data.motion.reels import SourceVideo, list_source_videos


class RecurrentClips(TrainingClips):
    """Clips whose T frames are trained on in T consecutive steps.

    An example holds:
      blurry: uint8 (T, 3, H, W, 3), each frame between its two neighbours.
      sharp: uint8 (T, H, W, 3), the targets.
      stamp: int32 (T,), counting up from a random start, so that the loss can tell whether a step continues the last.
    """

    def __init__(self, data: ConfigDict):
        super().__init__(data, data.clip_length)
        self._clip_length = data.clip_length
        self.batching = Batching(steps=data.clip_length)

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        # One more frame at each end gives the first and the last frame their neighbours.
        clip = self.clip(entry, rng, range(-1, self._clip_length + 1))
        times = np.arange(self._clip_length)
        windows = times[:, None] + np.arange(3)
        first_stamp = rng.integers(2, 2**30)  # An empty carry has the stamp 0, which no clip may seem to continue.
        stamps = (first_stamp + times).astype(np.int32)
        return {"blurry": clip.blurry[windows], "sharp": clip.sharp[1:-1], "stamp": stamps}


class HeldOutVideo(NamedTuple):
    name: str
    stems: list[str]  # The frames' file names, without suffixes.
    read_pairs: Callable[[], Iterator[Clip]]  # Yields each blurry frame (H, W, 3) with its sharp one.


def list_held_out_videos(config: ConfigDict) -> list[HeldOutVideo]:
    """Returns the split's paired videos or, without those, clips with synthetic blur."""
    data = config.data
    if paired_videos := list_pairs(data, data.split):
        return [
            HeldOutVideo(video.name, [file.stem for file in video.sharp], partial(_read_paired_video, video))
            for video in paired_videos
        ]
    render = partial(_render_clip, data, list_source_videos(data, data.split), config.test.size, config.test.frames)
    stems = [f"{time:05d}" for time in range(config.test.frames)]
    return [HeldOutVideo(f"clip{index:03d}", stems, partial(render, index)) for index in range(config.test.clips)]


def _read_paired_video(video: BlurPair) -> Iterator[Clip]:
    for blurry_file, sharp_file in zip(video.blurry, video.sharp, strict=True):
        yield Clip(read_frame(blurry_file), read_frame(sharp_file))


def _render_clip(
    data: ConfigDict, reels: Sequence[SourceVideo], size: Sequence[int], length: int, index: int
) -> Iterator[Clip]:
    """Renders a synthetic held-out clip. Its index is its seed, so every evaluation sees the same one."""
    rng = np.random.default_rng(index)
    reel_index = index % len(reels)
    last_start = max(0, reels[reel_index].length - length * data.blur.stride)
    start = int(rng.integers(last_start + 1))
    shot = random_shot(rng, data, reels, (reel_index, start), size, still=False)
    return (Clip(shot.blurry(time, rng, data.blur), shot.sharp(time)) for time in range(length))
