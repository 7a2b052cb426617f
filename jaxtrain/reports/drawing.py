"""Building blocks of pictures. Images are RGB uint8 (H, W, 3)."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxtrain.data.masks import VISIBLE_PALETTE, VOID

_COLOURS = (VISIBLE_PALETTE / VISIBLE_PALETTE.max(1, keepdims=True).clip(1) * 255).astype(np.uint8)
_COLOURS[VOID] = 255


def colour_of(label: int) -> tuple[int, ...]:
    return tuple(_COLOURS[1 + label % (VOID - 1)].tolist())


def overlay(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tints and outlines each object of the labels (H, W) in its own colour."""
    outline, colours = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)), _COLOURS[labels]
    tinted = cv2.copyTo(colours, outline, cv2.addWeighted(image, 0.6, colours, 0.4, 0))
    return cv2.copyTo(tinted, labels, image.copy())


def with_boxes(image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, texts: Sequence[str]) -> np.ndarray:
    """boxes: (N, 4) as x1, y1, x2, y2. Each label (N,) has its colour, and earlier boxes lie on top."""
    canvas, thickness = Image.fromarray(image), 1 + max(image.shape) // 600
    pen = ImageDraw.Draw(canvas)
    for box, label, text in list(zip(boxes.tolist(), labels, texts, strict=True))[::-1]:
        colour, font = colour_of(label), ImageFont.load_default(6 + 4 * thickness)
        pen.rectangle(box, outline=colour, width=thickness)
        pen.text((box[0] + 2, box[1] + 1), text, colour, font, stroke_width=1, stroke_fill="black")
    return np.asarray(canvas)


def captioned(image: np.ndarray, text: str, colour: tuple[int, int, int] = (0, 0, 0), side: int = 96) -> np.ndarray:
    """The image as a square of that side, with a line of text under it."""
    canvas = Image.new("RGB", (side, side + 14), "white")
    canvas.paste(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    ImageDraw.Draw(canvas).text((2, side + 1), text, colour)
    return np.asarray(canvas)


def grid(cells: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Images of one shape, row by row."""
    filled = [*cells, *[np.full_like(cells[0], 255)] * (-len(cells) % columns)]
    return sheet([filled[first : first + columns] for first in range(0, len(filled), columns)], len(cells[0]))


def sheet(rows: Sequence[Sequence[np.ndarray]], cell_height: int = 192) -> np.ndarray:
    """Equally many images of one shape per row, as a grid."""

    def cell(image: np.ndarray) -> np.ndarray:
        width = max(1, round(image.shape[1] * cell_height / image.shape[0]))
        resized = cv2.resize(image, (width, cell_height), interpolation=cv2.INTER_AREA)
        return np.pad(resized, ((1, 1), (1, 1), (0, 0)), constant_values=255)

    return np.vstack([np.hstack([cell(image) for image in row]) for row in rows])
