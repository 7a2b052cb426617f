"""The `data` keys that the recipes on moving pictures share."""

from math import inf
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.validation import require_ranges
from jaxtrain.errors import require_choice

SPLITS = ("train", "val", "test", "all")
_BOUNDS = {
    "data.val_share": (0, 0.99),
    "data.max_side": (16, 4096),
    "data.cached_gb": (0, inf),
    "data.generated.count": (1, inf),
    "data.generated.size": (24, 4096),
    "data.motion.speed": (0, 1000),
    "data.motion.period": (1, inf),
    "data.motion.objects": (0, 20),
}
_BLUR_BOUNDS = {
    "data.crop": (8, 4096),
    "data.flip": (0, 1),
    "data.reverse": (0, 1),
    "data.scale": (0.01, 4),
    "data.blur.exposure": (0, 1),
    "data.blur.shake": (0, 1000),
    "data.blur.sub_frames": (1, 255),
    "data.blur.noise": (0, 1),
    "data.blur.stride": (1, 100),
}


def motion_settings() -> dict[str, Any]:
    return dict(
        val_share=0.15,  # Of the photographs and videos, where the layout has no split of its own.
        max_side=1280,  # Motion is made from pictures no larger than this.
        cached_gb=8.0,  # Video files are held in memory, frame by frame.
        generated=dict(count=100, size=256),  # Pictures, used while `root` is empty.
        # Of the camera and of each cut-out. Pairs of numbers are the ends of a range, here and below.
        motion=dict(
            speed=[0.5, 10.0],  # At the fastest point of the path, in pixels a frame.
            period=[12.0, 40.0],  # Frames until it swings back.
            objects=[1, 3],
        ),
    )


def blur_settings() -> dict[str, Any]:
    return motion_settings() | dict(
        crop=256,  # The side of a training example.
        flip=0.5,  # The chance that a clip is mirrored,
        reverse=0.5,  # and that it runs backwards.
        suffix="",  # Of the split folders to use, such as DVD in train_DVD; empty: all.
        stills=False,  # Take every frame as a photograph.
        scale=[0.5, 1.0],  # Of the pictures that motion is made from.
        blur=dict(
            exposure=[0.2, 1.0],  # As a share of the time between two frames.
            shake=[0.0, 12.0],  # Pixels by which the camera jolts during an exposure, besides its smooth motion.
            sub_frames=[7, 15],  # That are averaged into a blurry frame.
            noise=[0.0, 0.005],  # Its standard deviation, as a share of white.
            stride=1,  # Frames of the footage for each one made: 8 turns 240 a second into 30, with their real blur.
        ),
    )


def check_motion(config: ConfigDict) -> None:
    require_choice("data.split", config.data.split, SPLITS)
    require_ranges(config, _BOUNDS)


def check_blur(config: ConfigDict) -> None:
    check_motion(config)
    require_ranges(config, _BLUR_BOUNDS)
