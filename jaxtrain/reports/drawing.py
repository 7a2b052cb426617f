"""Drawing masks, boxes and captions on images, and tiling images. Images are RGB uint8 (H, W, 3)."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxtrain.data.masks import VISIBLE_PALETTE, VOID

# The palette of the mask files, with each colour raised to full brightness.
_COLOURS = (VISIBLE_PALETTE / VISIBLE_PALETTE.max(1, keepdims=True).clip(1) * 255).astype(np.uint8)
_COLOURS[VOID] = 255
_CAPTION_HEIGHT = 14


def label_colour(label: int) -> tuple[int, ...]:
    """Returns the RGB colour of a class or track id. It is never the colour of the background or of void."""
    return tuple(_COLOURS[1 + label % (VOID - 1)].tolist())


def overlay_masks(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the image with each object of the uint8 labels (H, W) tinted and outlined in its own colour."""
    colours = _COLOURS[labels]
    outlines = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    tinted = cv2.addWeighted(image, 0.6, colours, 0.4, 0)
    outlined = cv2.copyTo(colours, outlines, tinted)
    return cv2.copyTo(outlined, labels, image.copy())


def draw_boxes(image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, texts: Sequence[str]) -> np.ndarray:
    """Returns the image with the boxes (N, 4), as x1, y1, x2, y2, and their texts drawn on it.

    Each of the labels (N,) chooses a colour. Earlier boxes lie on top of later ones.
    """
    canvas = Image.fromarray(image)
    pen = ImageDraw.Draw(canvas)
    thickness = 1 + max(image.shape) // 600
    font = ImageFont.load_default(6 + 4 * thickness)
    for box, label, text in reversed(list(zip(boxes.tolist(), labels, texts, strict=True))):
        colour = label_colour(label)
        pen.rectangle(box, outline=colour, width=thickness)
        pen.text((box[0] + 2, box[1] + 1), text, colour, font, stroke_width=1, stroke_fill="black")
    return np.asarray(canvas)


def add_caption(image: np.ndarray, text: str, colour: tuple[int, int, int] = (0, 0, 0), side: int = 96) -> np.ndarray:
    """Returns the image resized to a square of that side, with a line of text under it."""
    canvas = Image.new("RGB", (side, side + _CAPTION_HEIGHT), "white")
    canvas.paste(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC))
    ImageDraw.Draw(canvas).text((2, side + 1), text, colour)
    return np.asarray(canvas)


def tile_grid(cells: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """Tiles images of one shape row by row, at their own size. White cells fill up the last row."""
    blank = np.full_like(cells[0], 255)
    blanks_needed = -len(cells) % columns
    padded = list(cells) + [blank] * blanks_needed
    rows = [padded[start : start + columns] for start in range(0, len(padded), columns)]
    return tile_rows(rows, cell_height=len(cells[0]))


def tile_rows(rows: Sequence[Sequence[np.ndarray]], cell_height: int = 192, titles: Sequence[str] = ()) -> np.ndarray:
    """Tiles rows of images, each resized to `cell_height` and given a white border. The rows must be equally wide."""

    def to_cell(image: np.ndarray) -> np.ndarray:
        width = max(1, round(image.shape[1] * cell_height / image.shape[0]))
        resized = cv2.resize(image, (width, cell_height), interpolation=cv2.INTER_AREA)
        return np.pad(resized, ((1, 1), (1, 1), (0, 0)), constant_values=255)

    sheet = np.vstack([np.hstack([to_cell(image) for image in row]) for row in rows])
    if not titles:
        return sheet
    canvas = Image.fromarray(sheet)
    font = ImageFont.load_default(max(10, cell_height // 7))
    for index, title in enumerate(titles):
        corner = 6, 3 + index * (cell_height + 2)
        ImageDraw.Draw(canvas).text(corner, title, "white", font, stroke_width=2, stroke_fill="black")
    return np.asarray(canvas)
