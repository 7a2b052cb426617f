"""Optical flow (H, W, 2), as x and y in pixels: Middlebury's `.flo` files, and pictures of it."""

import struct
from pathlib import Path

import cv2
import numpy as np

from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically

_HEADER = struct.Struct("<4sii")
_TAG = b"PIEH"
_UNKNOWN = 1e9


def read_flo(path: Path) -> np.ndarray:
    """Unknown flow is NaN."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the flow {path}: {error.strerror}.") from error
    tag, width, height = _HEADER.unpack_from(content.ljust(_HEADER.size))
    if tag != _TAG or min(width, height) < 1:
        raise UsageError(f"{path} is not a .flo file: it does not start with {_TAG.decode()} and a size.")
    if len(content) != (expected := _HEADER.size + 8 * width * height):
        raise UsageError(f"{path} has {len(content)} bytes, but a flow of {width}x{height} takes {expected}.")
    flow = np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(height, width, 2)
    return np.where((np.abs(flow) <= _UNKNOWN).all(-1, keepdims=True), flow, np.nan)


def write_flo(path: Path, flow: np.ndarray) -> None:
    write_atomically(path, _HEADER.pack(_TAG, flow.shape[1], flow.shape[0]) + flow.astype("<f4").tobytes())


def longest(flow: np.ndarray) -> float:
    """But for a few outliers, and at least a pixel."""
    return max(1.0, float(np.percentile(np.linalg.norm(np.nan_to_num(flow), axis=-1), 99)))


def colour_wheel(flow: np.ndarray, full: float) -> np.ndarray:
    """RGB uint8. The hue is the direction, red for right; rest is white, `full` pixels saturate, unknown is black."""
    x, y = np.moveaxis(np.nan_to_num(flow), -1, 0)
    hsv = np.degrees(np.arctan2(y, x)) % 360, np.minimum(np.hypot(x, y) / full, 1), np.isfinite(flow).all(-1)
    return (255 * cv2.cvtColor(np.stack(hsv, -1).astype(np.float32), cv2.COLOR_HSV2RGB)).round().astype(np.uint8)
