"""The `data` keys that the flow, deblurring and stabilisation recipes share."""

from dataclasses import dataclass
from math import inf
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.validation import require_ranges
from jaxtrain.errors import require_choice

SPLITS = ("train", "val", "test", "all")
_MOTION_BOUNDS = {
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


@dataclass(frozen=True)
class MotionSettings:
    """The config's `data.motion` section. Each field is a range."""

    speed: tuple[float, float]
    period: tuple[float, float]
    objects: tuple[int, int]


@dataclass(frozen=True)
class BlurSettings:
    """The config's `data.blur` section."""

    exposure: tuple[float, float]
    shake: tuple[float, float]
    sub_frames: tuple[int, int]
    noise: tuple[float, float]
    stride: int


@dataclass(frozen=True)
class ClipSettings:
    """The keys of the config's `data` section that say how a training clip is synthesised and augmented."""

    crop: int
    flip: float
    reverse: float
    stills: bool
    scale: tuple[float, float]
    motion: MotionSettings
    blur: BlurSettings


def motion_settings() -> dict[str, Any]:
    """Returns the defaults of the `data` keys for synthetic motion."""
    return dict(
        val_share=0.15,  # The fraction of the photographs and videos that is held out if the data has no splits.
        max_side=1280,  # Photographs and frames are scaled down to this longer side before motion is synthesised.
        cached_gb=8.0,  # The memory limit in GiB on the frames of video files, which are decoded once and kept as JPEG.
        generated=dict(
            count=100,  # The number of synthetic photographs in each split, which are used if `data.root` is empty.
            size=256,  # The side of a synthetic photograph, in pixels.
        ),
        motion=dict(
            speed=[0.5, 10.0],  # The range of the peak speed of the camera and of each object, in pixels per frame.
            period=[12.0, 40.0],  # The range of the period, in frames, with which the camera and the objects oscillate.
            objects=[1, 3],  # The range of the number of cut-out objects that move in front of the background.
        ),
    )


def blur_settings() -> dict[str, Any]:
    """Returns the defaults of the `data` keys for blurry and sharp clips, including those for synthetic motion."""
    return motion_settings() | dict(
        crop=256,  # The side of a square training crop, in pixels.
        flip=0.5,  # The probability that a training clip is flipped horizontally.
        reverse=0.5,  # The probability that a training clip is reversed in time.
        suffix="",  # Only the top folders of pairs whose names end in this are used, such as DVD for train_DVD.
        stills=False,  # Whether synthetic clips treat each frame of a video as a photograph, instead of playing it.
        scale=[0.5, 1.0],  # The range of the factor by which the background is scaled before motion is synthesised.
        blur=dict(
            exposure=[0.2, 1.0],  # The range of the exposure time, as a fraction of the time between two frames.
            shake=[0.0, 12.0],  # The range of the camera shake in one exposure, in pixels, on top of the smooth motion.
            sub_frames=[7, 15],  # The range of the number of sub-frames that are averaged into one blurry frame.
            noise=[0.0, 0.005],  # The range of the standard deviation of the added Gaussian noise, where white is 1.
            # The number of video frames that one synthetic frame advances by. For example, 8 turns 240 frames per
            # second into 30, with real motion blur.
            stride=1,
        ),
    )


def check_motion(config: ConfigDict) -> None:
    """Raises `UsageError` if a key of `motion_settings` has an invalid value."""
    require_choice("data.split", config.data.split, SPLITS)
    require_ranges(config, _MOTION_BOUNDS)


def check_blur(config: ConfigDict) -> None:
    """Raises `UsageError` if a key of `blur_settings` has an invalid value."""
    check_motion(config)
    require_ranges(config, _BLUR_BOUNDS)
