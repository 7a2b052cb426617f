"""Draws inputs, outputs and targets side by side, with maps of their errors."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from jaxtrain.reports.drawing import tile_rows

MAX_DRAWN = 6  # The rows of a picture, and the scans that an evaluation draws.
_TITLES = ("input", "output", "target", "input - target", "output - target")
_SATURATED_ERROR = 0.25  # An error this large is fully red, or fully blue if it is negative.
_TITLE_HEIGHT = 14


def draw_comparison(inputs: np.ndarray, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Draws a row of titled panels for each of the first few images (N, H, W, C)."""
    rows = []
    for image, output, target in zip(inputs[:MAX_DRAWN], np.nan_to_num(outputs), targets, strict=False):
        images = [_to_rgb(image), _to_rgb(output), _to_rgb(target)]
        rows.append([*images, _error_map(image - target), _error_map(output - target)])
    panel_height = int(np.clip(inputs.shape[1], 128, 512))
    picture = Image.fromarray(tile_rows(rows, panel_height))
    picture = ImageOps.expand(picture, (0, _TITLE_HEIGHT, 0, 0), "white")
    for column, title in enumerate(_TITLES):
        ImageDraw.Draw(picture).text((column * picture.width // len(_TITLES) + 2, 1), title, "black")
    return np.asarray(picture)


def _to_rgb(image: np.ndarray) -> np.ndarray:
    """Converts an image (H, W, C) in [0, 1] to RGB uint8. Unless it has three channels, its first is shown in grey."""
    rgb = image if image.shape[-1] == 3 else image[..., :1].repeat(3, -1)
    return (255 * rgb.clip(0, 1)).round().astype(np.uint8)


def _error_map(error: np.ndarray) -> np.ndarray:
    """Colours a signed error (H, W, C) from blue through white to red."""
    strength = error.mean(-1) / _SATURATED_ERROR
    return _to_rgb(1 - np.stack([-strength, np.abs(strength), strength], axis=-1))
