"""Reads volumes and photographs as stacks of slices in [0, 1], and writes such slices back in their file's form."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain.data.images import PICTURE_SUFFIXES, read_image, to_8_bits, write_picture
from jaxtrain.errors import UsageError
from jaxtrain.recipes.superres.volume_files import Writer, read_volume

# These limits catch a wrong intensity window, and still allow for the overshoot of an interpolated scan. They apply
# after the window has been scaled to [0, 1].
_MAX_BRIGHTEST = 2.0
_MIN_BRIGHTEST = 0.01
_MAX_CLIPPED_RMS = 0.01  # The root mean square of what lies below 0, over the whole volume.


@dataclass(frozen=True)
class ScanSettings:
    """The keys of the config's `data` section that decide how a file is read."""

    channels: int
    slice_axis: int
    floor: float
    peak: float
    clip: bool


class Window(NamedTuple):
    """An intensity window: the values of a volume that become 0 and 1."""

    floor: float
    peak: float


class Scan(NamedTuple):
    slices: np.ndarray  # Float32 (S, H, W, C), with 1 as full brightness. A photograph is one slice.
    write_like: Writer  # Saves slices of the same shape with this file's format, orientation, range and header.
    window: Window | None = None  # A photograph has none.


def read_scan(path: Path, settings: ScanSettings, window: Window | None = None) -> Scan:
    """Reads a volume or a photograph. Pass an input's `window` to read its target or prediction on the same scale."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if path.name.lower().endswith(PICTURE_SUFFIXES):
        return _read_photograph(path, settings.channels)
    volume, write_volume = read_volume(path)
    if settings.channels not in (0, 1, len(volume)):
        raise UsageError(f"{path} has {len(volume)} sequences, but the model takes data.channels={settings.channels}.")
    volume[np.isnan(volume)] = settings.floor
    window = window or _choose_window(volume, settings)
    _check_intensities(path, volume, window, settings)
    floor = np.float32(window.floor)
    span = np.float32(window.peak - window.floor)

    def write(output: Path, slices: np.ndarray) -> None:
        write_volume(output, slices_to_volume(slices, settings.slice_axis) * span + floor)

    slices = _volume_to_slices(volume, settings.slice_axis)
    return Scan(np.divide((slices - floor).clip(0), span, order="C"), write, window)


def _choose_window(volume: np.ndarray, settings: ScanSettings) -> Window:
    """Returns the configured window or, if `data.peak` is 0, one that spans this volume."""
    if settings.peak:
        return Window(settings.floor, settings.peak)
    floor = settings.floor if settings.clip else min(settings.floor, float(volume.min()))
    peak = float(volume.max()) if volume.max() > floor else floor + 1
    return Window(floor, peak)


def _check_intensities(path: Path, volume: np.ndarray, window: Window, settings: ScanSettings) -> None:
    """Refuses a volume that is far too bright or too dark for the window, or that would lose much below its floor."""
    lowest = float(volume.min())
    highest = float(volume.max())
    span = window.peak - window.floor
    description = f"{path} has values from {lowest:g} to {highest:g}"

    is_too_bright = highest > window.floor + _MAX_BRIGHTEST * span
    is_too_dark = 0 < highest - window.floor < _MIN_BRIGHTEST * span
    if not math.isfinite(highest - lowest) or is_too_bright or is_too_dark:
        advice = (
            "or to 0 for each input's own range" if settings.peak else "and bring both scans of a pair to one scale"
        )
        raise UsageError(
            f"{description}, far from the range [{window.floor:g}, {window.peak:g}]. "
            f"Set --config.data.peak to full brightness, {advice}."
        )

    clipped_rms = np.linalg.norm(volume[volume < window.floor] - window.floor) / math.sqrt(volume.size) / span
    if clipped_rms > _MAX_CLIPPED_RMS and not settings.clip:
        raise UsageError(
            f"{description}, and those below {window.floor:g} would be lost. Set --config.data.floor to the darkest "
            "value, such as -1024 for CT, or pass --config.data.clip=true to cut them off on purpose."
        )


def _volume_to_slices(volume: np.ndarray, slice_axis: int) -> np.ndarray:
    """Converts (C, X, Y, Z) to (S, H, W, C). As in the original, the volume is first rotated in the X-Z plane."""
    return np.moveaxis(np.rot90(volume, 1, (1, 3)), (1 + slice_axis, 0), (0, 3))


def slices_to_volume(slices: np.ndarray, slice_axis: int) -> np.ndarray:
    """Converts (S, H, W, C) back to (C, X, Y, Z), the layout of a `.npy` file."""
    return np.rot90(np.moveaxis(slices, (0, 3), (1 + slice_axis, 0)), -1, (1, 3))


def _read_photograph(path: Path, channels: int) -> Scan:
    image = read_image(path)
    if channels not in (0, 1, 3):
        raise UsageError(f"{path} is an image, with 1 or 3 channels, but the model takes data.channels={channels}.")
    if not isinstance(image, np.ndarray):
        return scan_from_image(to_8_bits(image, "L" if image.mode in ("1", "L", "LA") else "RGB"), channels)
    if image.dtype != np.uint16:
        raise UsageError(f"{path} is an image of {image.dtype} values. Save it with 8 or 16 bits, or as a volume.")
    return scan_from_image(image if image.ndim == 2 else to_8_bits(image, "RGB"), channels)


def scan_from_image(image: np.ndarray, channels: int) -> Scan:
    """Returns the one-slice scan of an 8- or 16-bit image (H, W) or (H, W, 3). Grey is repeated if `channels` is 3."""
    dtype = image.dtype
    peak = np.iinfo(dtype).max
    is_grey = image.ndim == 2

    def write(output: Path, slices: np.ndarray) -> None:
        values = slices[0].mean(-1) if is_grey else slices[0]
        write_picture(output, (peak * values.clip(0, 1)).round().astype(dtype))

    slices = np.atleast_3d(image)[None] / np.float32(peak)
    if is_grey and channels == 3:
        slices = slices.repeat(3, -1)
    return Scan(slices, write)
