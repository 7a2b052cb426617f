"""Middlebury `.flo` files and colour-coded pictures of optical flow. Flow is (H, W, 2), as x and y in pixels."""

import struct
from pathlib import Path

import cv2
import numpy as np

from jaxtrain.errors import UsageError
from jaxtrain.paths import write_atomically

_HEADER = struct.Struct("<4sii")
_TAG = b"PIEH"
_LARGEST_KNOWN = 1e9  # The format marks unknown flow with larger values.


def read_flo(path: Path) -> np.ndarray:
    """Returns the flow in a `.flo` file, with NaN where it is unknown."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the flow {path}: {error.strerror}.") from error
    tag, width, height = _HEADER.unpack_from(content.ljust(_HEADER.size))
    if tag != _TAG or min(width, height) < 1:
        raise UsageError(f"{path} is not a .flo file: it does not start with {_TAG.decode()} and a size.")
    expected_bytes = _HEADER.size + 8 * width * height
    if len(content) != expected_bytes:
        raise UsageError(f"{path} has {len(content)} bytes, but a flow of {width}x{height} takes {expected_bytes}.")
    flow = np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(height, width, 2)
    known = (np.abs(flow) <= _LARGEST_KNOWN).all(-1, keepdims=True)
    return np.where(known, flow, np.nan)


def write_flo(path: Path, flow: np.ndarray) -> None:
    height, width = flow.shape[:2]
    write_atomically(path, _HEADER.pack(_TAG, width, height) + flow.astype("<f4").tobytes())


def flow_display_scale(flow: np.ndarray) -> float:
    """Returns the 99th percentile of the flow's magnitude, and at least one pixel, as a scale for `flow_to_rgb`."""
    magnitudes = np.linalg.norm(np.nan_to_num(flow), axis=-1)
    return max(1.0, float(np.percentile(magnitudes, 99)))


def flow_to_rgb(flow: np.ndarray, full: float) -> np.ndarray:
    """Returns a picture of the flow, RGB uint8 (H, W, 3).

    Hue shows the direction, with red for rightwards. Saturation shows the magnitude, from white at rest to a pure
    colour at `full` pixels. Unknown flow is black.
    """
    x, y = np.moveaxis(np.nan_to_num(flow), -1, 0)
    hue = np.degrees(np.arctan2(y, x)) % 360
    saturation = np.minimum(np.hypot(x, y) / full, 1)
    value = np.isfinite(flow).all(-1)
    hsv = np.stack([hue, saturation, value], -1).astype(np.float32)
    return (255 * cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)).round().astype(np.uint8)
