"""Inputs, outputs and targets side by side, with maps of their differences."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from jaxtrain.reports.drawing import sheet

SHOWN = 6
_TITLES = ("input", "output", "target", "input - target", "output - target")
_FULL_COLOUR = 0.25  # The difference that is fully red, or blue if negative.
_TITLE_HEIGHT = 14


def panels(inputs: np.ndarray, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A row for each of the first few images (N, H, W, C). Three channels are shown as red, green and blue."""
    rows = [
        [*map(_shown, (poor, output, target)), _difference(poor - target), _difference(output - target)]
        for poor, output, target in zip(inputs[:SHOWN], np.nan_to_num(outputs), targets, strict=False)
    ]
    picture = Image.fromarray(sheet(rows, int(np.clip(inputs.shape[1], 128, 512))))
    picture = ImageOps.expand(picture, (0, _TITLE_HEIGHT, 0, 0), "white")
    for column, title in enumerate(_TITLES):
        ImageDraw.Draw(picture).text((column * picture.width // len(_TITLES) + 2, 1), title, "black")
    return np.asarray(picture)


def _shown(image: np.ndarray) -> np.ndarray:
    channels = image if image.shape[-1] == 3 else image[..., :1].repeat(3, -1)
    return (255 * channels.clip(0, 1)).round().astype(np.uint8)


def _difference(signed: np.ndarray) -> np.ndarray:
    strength = signed.mean(-1) / _FULL_COLOUR
    return _shown(1 - np.stack([-strength, np.abs(strength), strength], axis=-1))
