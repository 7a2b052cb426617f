"""Volumes and photographs as stacks of slices, and back into the form of the file that they came from."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
from ml_collections import ConfigDict

from jaxtrain.data.images import PICTURE_SUFFIXES, read_image, write_picture
from jaxtrain.errors import UsageError, import_extra

_SEQUENCES = ("FLAIRarray", "T1array", "T2array")
_MOST_SEQUENCES, _MOST_VALUES = 8, 2**28
# Interpolation overshoots [0, 1], but not so far: the highest value, and the root mean square of what lies below 0.
_HIGHEST, _MOST_CLIPPED = 2.0, 0.01
_DIMMEST = 0.01

Writer = Callable[[Path, np.ndarray], None]


class Window(NamedTuple):
    """The values of a volume that become 0 and 1."""

    floor: float
    peak: float


class Scan(NamedTuple):
    slices: np.ndarray  # Float32 (S, H, W, C), with 1 as full brightness. A photograph is one slice.
    write_like: Writer  # Saves other such slices with this file's format, orientation, range and header.
    window: Window | None = None  # Of a volume.


def read_scan(path: Path, data: ConfigDict, window: Window | None = None) -> Scan:
    """A target or a prediction is read with its input's `window`, so that both are on one scale."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if path.name.lower().endswith(PICTURE_SUFFIXES):
        return _photograph(path, data.channels)
    volume, write = _volume(path)
    if data.channels not in (0, 1, len(volume)):
        raise UsageError(f"{path} has {len(volume)} sequences, but the model takes data.channels={data.channels}.")
    volume[np.isnan(volume)] = data.floor
    floor, peak = window = window or _window_of(volume, data)
    span = np.float32(peak - floor)
    _require_within(path, volume, window, data)
    slices = np.moveaxis(np.rot90(volume, 1, (1, 3)), (1 + data.slice_axis, 0), (0, 3))
    scaled = np.divide((slices - np.float32(floor)).clip(0), span, order="C")
    return Scan(
        scaled, lambda output, x: write(output, as_volume(x, data.slice_axis) * span + np.float32(floor)), window
    )


def _window_of(volume: np.ndarray, data: ConfigDict) -> Window:
    if data.peak:
        return Window(data.floor, data.peak)
    floor = data.floor if data.clip else min(data.floor, float(volume.min()))
    return Window(floor, float(volume.max()) if volume.max() > floor else floor + 1)


def _require_within(path: Path, volume: np.ndarray, window: Window, data: ConfigDict) -> None:
    low, high, span = float(volume.min()), float(volume.max()), window.peak - window.floor
    found = f"{path} has values from {low:g} to {high:g}"
    if (
        not math.isfinite(high - low)
        or high > window.floor + _HIGHEST * span
        or 0 < high - window.floor < _DIMMEST * span
    ):
        own_range = (
            ", or to 0 for each input's own range" if data.peak else ", and bring both scans of a pair to one scale"
        )
        raise UsageError(
            f"{found}, far from the range [{window.floor:g}, {window.peak:g}]. "
            f"Set --config.data.peak to full brightness{own_range}."
        )
    lost = np.linalg.norm(volume[volume < window.floor] - window.floor) / math.sqrt(volume.size) / span
    if lost > _MOST_CLIPPED and not data.clip:
        raise UsageError(
            f"{found}, and those below {window.floor:g} would be lost. Set --config.data.floor to the darkest value, "
            "such as -1024 for CT, or pass --config.data.clip=true to cut them off on purpose."
        )


def as_volume(slices: np.ndarray, slice_axis: int) -> np.ndarray:
    """(S, H, W, C) -> (C, X, Y, Z), as a `.npy` file has it."""
    return np.rot90(np.moveaxis(slices, (0, 3), (1 + slice_axis, 0)), -1, (1, 3))


def of_pixels(pixels: np.ndarray, channels: int) -> Scan:
    """From 8 or 16 bits, (H, W) or (H, W, 3)."""
    dtype, grey, peak = pixels.dtype, pixels.ndim == 2, np.iinfo(pixels.dtype).max

    def write(output: Path, slices: np.ndarray) -> None:
        write_picture(output, (peak * (slices[0].mean(-1) if grey else slices[0]).clip(0, 1)).round().astype(dtype))

    values = np.atleast_3d(pixels)[None] / np.float32(peak)
    return Scan(values.repeat(3, -1) if grey and channels == 3 else values, write)


def _photograph(path: Path, channels: int) -> Scan:
    image = read_image(path)
    if image.mode in ("I", "F") or channels not in (0, 1, 3):
        raise UsageError(f"{path} is an image of mode {image.mode}. It must have 8 or 16 bits, for 1 or 3 channels.")
    if image.mode.startswith("I;16"):
        return of_pixels(np.asarray(image, np.uint16), channels)
    return of_pixels(np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")), channels)


def _volume(path: Path) -> tuple[np.ndarray, Writer]:
    """Float32 (C, X, Y, Z), and what saves another like it."""
    if not (suffix := next(filter(path.name.lower().endswith, _VOLUMES), None)):
        raise UsageError(f"{path} is none of {', '.join(SUFFIXES)}.")
    try:
        volume, write = _VOLUMES[suffix](path)
        return volume.astype(np.float32, casting="same_kind"), write
    except (OSError, EOFError, ValueError, TypeError, IndexError, zlib.error, scipy.io.matlab.MatReadError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def _require_shape(path: Path, shape: tuple[int, ...], sequence_axis: int) -> None:
    """Before the values are read."""
    if len(shape) not in (3, 4) or 0 in shape or (len(shape) == 4 and shape[sequence_axis] > _MOST_SEQUENCES):
        where = "last" if sequence_axis else "first"
        raise UsageError(f"{path} has the shape {shape}, not three axes and up to {_MOST_SEQUENCES} sequences {where}.")
    if math.prod(shape) > _MOST_VALUES:
        raise UsageError(f"{path} has the shape {shape}; the limit is {_MOST_VALUES:,} values. Cut it into parts.")


def _npy(path: Path) -> tuple[np.ndarray, Writer]:
    stored = np.lib.format.open_memmap(path, "r")  # Unpickles nothing.
    _require_shape(path, shape := stored.shape, 0)

    def write(output: Path, volume: np.ndarray) -> None:
        with output.open("wb") as file:
            np.save(file, volume.reshape(shape))

    return np.asarray(stored).reshape(-1, *shape[-3:]), write


def _mat(path: Path) -> tuple[np.ndarray, Writer]:
    if scipy.io.matlab.matfile_version(path)[0] > 1:
        raise UsageError(f"{path} is in MATLAB's -v7.3 format. Save it with -v7.")
    shapes = {name: shape for name, shape, _ in scipy.io.whosmat(path)}
    if len({shapes.get(name) for name in _SEQUENCES}) > 1 or _SEQUENCES[0] not in shapes:
        raise UsageError(f"{path} must hold {', '.join(_SEQUENCES)} in one shape, not {shapes}.")
    _require_shape(path, (len(_SEQUENCES), *shapes[_SEQUENCES[0]]), 0)
    arrays = scipy.io.loadmat(path, variable_names=_SEQUENCES)

    def write(output: Path, volume: np.ndarray) -> None:
        scipy.io.savemat(output, dict(zip(_SEQUENCES, volume, strict=True)), appendmat=False, do_compression=True)

    return np.stack([np.atleast_3d(arrays[name]) for name in _SEQUENCES]), write


def _nifti(path: Path) -> tuple[np.ndarray, Writer]:
    """Turned to RAS, so that the order in which a file stores its axes makes no difference."""
    nibabel: Any = import_extra("nibabel", "superres", f"Reading {path}")
    try:
        image = nibabel.load(path, mmap=False)
    except (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError) as error:
        raise ValueError(error) from error
    _require_shape(path, image.shape, -1)
    stored = nibabel.io_orientation(image.affine)
    back = nibabel.orientations.ornt_transform(nibabel.orientations.axcodes2ornt("RAS"), stored)

    def write(output: Path, volume: np.ndarray) -> None:
        values = nibabel.apply_orientation(np.moveaxis(volume, 0, -1), back).reshape(image.shape)
        nibabel.save(type(image)(values, image.affine, image.header), output)

    values = image.get_fdata("unchanged", np.float32).reshape(*image.shape[:3], -1)
    return np.moveaxis(nibabel.apply_orientation(values, stored), -1, 0), write


_VOLUMES = {".npy": _npy, ".mat": _mat, ".nii": _nifti, ".nii.gz": _nifti}
SUFFIXES = (*_VOLUMES, *PICTURE_SUFFIXES)
