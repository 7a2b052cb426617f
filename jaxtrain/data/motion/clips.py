"""Clips of blurry and sharp frames, cropped from paired videos or synthesised from photographs and videos."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.images import File, read_frame
from jaxtrain.data.motion.pairs import BlurPair, list_pairs
from jaxtrain.data.motion.reels import ClipStarts, SourceVideo, check_video_lengths, list_source_videos
from jaxtrain.data.motion.settings import BlurSettings, ClipSettings
from jaxtrain.data.motion.shots import Shot, background_frames


class Clip(NamedTuple):
    """Corresponding blurry and sharp frames, both RGB uint8 (T, H, W, 3)."""

    blurry: np.ndarray
    sharp: np.ndarray


def random_shot(
    rng: np.random.Generator,
    data: ClipSettings | ConfigDict,
    reels: Sequence[SourceVideo],
    place: tuple[int, int],
    size: Sequence[int],
    still: bool,
) -> Shot:
    """Returns random motion over the background at `place`, which is an index into `reels` and a frame of that video.

    The video plays on behind the synthetic motion, unless `still` or `data.stills` freezes it.
    """
    reel_index, start = place
    reel = reels[reel_index]
    is_frozen = still or data.stills or reel.length == 1
    stride = 0 if is_frozen else data.blur.stride
    background = background_frames(reel, start, rng.uniform(*data.scale))
    return Shot(rng, background, reels, size, data.motion, stride)


def render_clip(shot: Shot, times: Sequence[int], rng: np.random.Generator, blur: BlurSettings | ConfigDict) -> Clip:
    """Renders the blurry and the sharp frame at each of the times."""
    blurry = np.stack([shot.blurry(time, rng, blur) for time in times])
    sharp = np.stack([shot.sharp(time) for time in times])
    return Clip(blurry, sharp)


def read_cropped_clip(pair: BlurPair, times: Sequence[int], side: int, where: np.ndarray) -> Clip:
    """Reads the same square crop of a pair's frames. Times are clamped to the video, and small frames are reflected.

    `where` (2,) places the crop, from (0, 0) at the top left towards (1, 1) at the bottom right.
    """
    frame_indices = np.clip(times, 0, len(pair.sharp) - 1).tolist()

    def crop(frame: np.ndarray) -> np.ndarray:
        max_offsets = np.maximum(np.subtract(frame.shape[:2], side), 0)
        top, left = (where * (max_offsets + 1)).astype(int)
        patch = frame[top : top + side, left : left + side]
        return np.pad(patch, [(0, side - patch.shape[0]), (0, side - patch.shape[1]), (0, 0)], "symmetric")

    def read_crops(files: Sequence[File]) -> np.ndarray:
        return np.stack([crop(read_frame(files[index])) for index in frame_indices])

    return Clip(read_crops(pair.blurry), read_crops(pair.sharp))


class TrainingClips:
    """The base of a training source of clips. An entry is a photograph, or a frame at which `length` frames can start.

    The clips come from the pairs in `data.root` if it has any, and are otherwise synthesised.
    """

    def __init__(self, data: ConfigDict, length: int):
        self._data = data  # Subclasses read the keys of their own recipe from this.
        self._sampling = settings_from(ClipSettings, data)
        self._pairs = list_pairs(data, "train")
        self._reels = [] if self._pairs else list_source_videos(data, "train")
        if self._pairs:
            frames_needed = length
            lengths = [(pair.name, len(pair.sharp)) for pair in self._pairs]
        else:
            frames_needed = 1 if data.stills else (length - 1) * data.blur.stride + 1
            # A photograph counts as a video that is just long enough for one clip.
            lengths = [(reel.name, frames_needed if reel.length == 1 else reel.length) for reel in self._reels]
        check_video_lengths(lengths, frames_needed)
        self._names = [name for name, _ in lengths]
        self._starts = ClipStarts([max(0, frames - frames_needed + 1) for _, frames in lengths])

    def __len__(self) -> int:
        return len(self._starts)

    def name(self, entry: int) -> str:
        video, start = self._starts[entry]
        return f"{self._names[video]} from frame {start}"

    def clip(self, entry: int, rng: np.random.Generator, times: Sequence[int]) -> Clip:
        """Returns the frames at `times` after the entry's start, which share one random crop, flip and reversal."""
        settings = self._sampling
        video, start = self._starts[entry]
        if rng.random() < settings.reverse:
            times = times[::-1]
        if self._pairs:
            clip = read_cropped_clip(self._pairs[video], [start + time for time in times], settings.crop, rng.random(2))
        else:
            shot = random_shot(rng, settings, self._reels, (video, start), (settings.crop, settings.crop), still=False)
            clip = render_clip(shot, times, rng, settings.blur)
        if rng.random() < settings.flip:
            return Clip(clip.blurry[:, :, ::-1], clip.sharp[:, :, ::-1])
        return clip
