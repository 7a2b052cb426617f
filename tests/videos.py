"""Small files of moving pictures, for the recipes that learn from them."""

from fractions import Fraction

import numpy as np
from PIL import Image

from jaxtrain.data.playback import Playback
from jaxtrain.data.scenes import collage
from jaxtrain.data.video_writer import VideoWriter

RATE = Fraction(30000, 1001)


def pan(count, size=(24, 32), seed=0):
    """The camera moves right by a pixel a frame."""
    picture = collage(np.random.default_rng(seed), 160)
    return [picture[: size[0], time : time + size[1]] for time in range(count)]


def save_frames(folder, frames):
    folder.mkdir(parents=True)
    for time, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{time:03d}.png")
    return folder


def save_video(path, frames):
    with VideoWriter(path, Playback(1 / RATE), faithful=True) as writer:
        for frame in frames:
            writer.write(frame)
    return path


def save_blur_pair(folder, count, names=("input", "GT"), size=(24, 32)):
    """The blurry frames are the sharp ones at half the brightness."""
    save_frames(folder / names[0], [frame // 2 for frame in pan(count, size)])
    save_frames(folder / names[1], pan(count, size))
