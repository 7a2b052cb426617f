"""Whole shaky videos, real or synthetic, for evaluation and prediction."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.footage import open_footage
from jaxtrain.data.images import read_frame
from jaxtrain.data.motion.reels import SourceVideo
from jaxtrain.data.playback import Playback
from jaxtrain.recipes.stabilise.data import SampleSettings, Split, read_or_find_matches, resize_frame
from jaxtrain.recipes.stabilise.layouts import ShakyVideo
from jaxtrain.recipes.stabilise.shake import ShakyShot, ShotSettings
from jaxtrain.recipes.stabilise.spline import normalise_matches


class ShakyFrame(NamedTuple):
    image: np.ndarray  # uint8 (H, W, 3), at the video's own size.
    matches: np.ndarray  # (N, 4) in [-1, 1]. N is 0 if there is no stable video to match.


class HeldOutVideo(NamedTuple):
    name: str
    read_frames: Callable[[], Iterator[ShakyFrame]]
    playback: Playback = Playback()

    def read_images(self) -> Iterator[np.ndarray]:
        return (frame.image for frame in self.read_frames())


def list_held_out_videos(config: ConfigDict, split: Split) -> list[HeldOutVideo]:
    """Returns the split's real shaky videos or, without those, clips with synthetic shake."""
    settings = SampleSettings.from_config(config)
    if split.videos:
        return [
            HeldOutVideo(video.name, partial(_read_video, settings, video), open_footage(video.path).playback)
            for video in split.videos
        ]
    render = partial(_render_clip, settings.shot, split.reels, config.test.size, config.test.frames)
    return [HeldOutVideo(f"clip{index:03d}", partial(render, index)) for index in range(config.test.clips)]


def _read_video(settings: SampleSettings, video: ShakyVideo) -> Iterator[ShakyFrame]:
    for time, image in enumerate(open_footage(video.path).frames):
        if video.stable:
            shaky = resize_frame(image, settings.size)
            stable = resize_frame(read_frame(video.stable[time]), settings.size)
            matches = read_or_find_matches(settings, video, time, shaky, stable)
        else:
            matches = np.zeros((0, 4))
        yield ShakyFrame(image, normalise_matches(matches, settings.size))


def _render_clip(
    settings: ShotSettings, reels: Sequence[SourceVideo], size: Sequence[int], length: int, index: int
) -> Iterator[ShakyFrame]:
    """Renders a synthetic held-out clip. Its index is its seed, so every evaluation sees the same one."""
    rng = np.random.default_rng(index)
    shot = ShakyShot(rng, settings, reels, reel_index=index % len(reels), start=0, size=size, length=length)
    for time in range(length):
        yield ShakyFrame(shot.shaky(time), normalise_matches(shot.matches(time), size))
