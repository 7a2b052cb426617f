"""Pictures of masks and prompts."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxtrain.engine.task import Batch, Pictures
from jaxtrain.recipes.vos.prompts.prompt import Prompt
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.reports.drawing import label_colour, overlay_masks, tile_rows
from jaxtrain.trees import Variables


def comparison(
    frames: Sequence[np.ndarray], truth: Sequence[np.ndarray], predicted: Sequence[np.ndarray]
) -> np.ndarray:
    """Draws the truth above the prediction."""
    rows = [[overlay_masks(*pair) for pair in zip(frames, labels, strict=True)] for labels in (truth, predicted)]
    return tile_rows(rows, titles=("truth", "prediction"))


def training_clip(make_tracker: Callable[..., Tracker], variables: Variables, batch: Batch) -> Pictures:
    """The clip of the batch that has the most objects."""
    index = batch["object_count"].argmax()
    frames, truth, tracker = batch["frames"][index], batch["labels"][index], make_tracker(variables)
    predicted = [tracker.track(frame, None if time else truth[0]) for time, frame in enumerate(frames)]
    return {"clip": comparison(frames, truth, predicted)}


def draw_clips(batch: Batch) -> Pictures:
    """Draws each clip of a training batch as a row of its frames, with their labels."""
    clips = zip(batch["frames"], batch["labels"], strict=True)
    return {"clips": tile_rows([[overlay_masks(*pair) for pair in zip(*clip, strict=True)] for clip in clips])}


def draw_prompts(frame: np.ndarray, labels: np.ndarray, prompts: Sequence[Prompt]) -> np.ndarray:
    """Draws a frame's prompts over the masks that they gave. A positive click is green, and a negative one red."""
    canvas = Image.fromarray(overlay_masks(frame, labels))
    pen = ImageDraw.Draw(canvas)
    unit = max(1, round(max(frame.shape) / 400))
    font = ImageFont.load_default(8 * unit + 2)
    for line, prompt in enumerate(prompts):
        colour = label_colour(prompt.id - 1)
        anchor = (2.0, 10.0 * unit * line)
        if prompt.mask and (labels == prompt.id).any():
            left, top, _, _ = cv2.boundingRect((labels == prompt.id).view(np.uint8))
            anchor = left, top
        for clicks, fill in ((prompt.negative_points, "red"), (prompt.points, "lime")):
            for x, y in clicks:
                pen.circle((x, y), 3 * unit, fill, "white", unit)
                anchor = x + 3 * unit, y
        if prompt.box:
            pen.rectangle(list(prompt.box), outline=colour, width=unit)
            anchor = max(prompt.box[0], 0) + unit, max(prompt.box[1], 0)
        text = f"{prompt.id} absent" if prompt.absent else str(prompt.id)
        pen.text(anchor, text, colour, font, stroke_width=unit, stroke_fill="white")
    return np.asarray(canvas)
