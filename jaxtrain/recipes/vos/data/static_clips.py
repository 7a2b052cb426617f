"""Clips made from one image, by moving it."""

import cv2
import numpy as np
from PIL import Image

from jaxtrain.data import colour
from jaxtrain.recipes.vos.data.clips import FILL, Clip, ClipSettings, keep_objects, strong_jitter, wash_out

_WINDOW_ATTEMPTS, _ASPECTS = 10, (3 / 4, 4 / 3)


def _moved(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Perhaps mirrored, then sheared, turned, scaled and shifted about the centre."""
    size = np.array(mask.shape[::-1])
    mirror = np.diag([-1 if rng.random() < 0.3 else 1, 1])
    shear = np.array([[1, np.tan(np.radians(rng.uniform(-10, 10)))], [0, 1]])
    linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-20, 20), rng.uniform(0.9, 1.1))[:, :2] @ shear @ mirror
    centre = (size - 1) / 2
    affine = np.column_stack([linear, centre + np.round(rng.uniform(-0.1, 0.1, 2) * size) - linear @ centre])
    return (
        cv2.warpAffine(image, affine, size.tolist(), flags=cv2.INTER_CUBIC, borderValue=FILL),
        cv2.warpAffine(mask, affine, size.tolist(), flags=cv2.INTER_NEAREST),
    )


def _window(size: tuple[int, ...], rng: np.random.Generator) -> tuple[slice, slice]:
    """Most of the image, nearly square; failing that, the largest central part of an allowed shape."""
    height, width = size
    for _ in range(_WINDOW_ATTEMPTS):
        area, aspect = rng.uniform(0.8, 1) * height * width, np.exp(rng.uniform(*np.log(_ASPECTS)))
        rows, columns = round((area / aspect) ** 0.5), round((area * aspect) ** 0.5)
        if 0 < rows <= height and 0 < columns <= width:
            top, left = rng.integers([height - rows + 1, width - columns + 1])
            break
    else:
        rows, columns = min(height, round(width / _ASPECTS[0])), min(width, round(height * _ASPECTS[1]))
        top, left = (height - rows) // 2, (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def static_clip(
    image: np.ndarray, mask: np.ndarray, length: int, rng: np.random.Generator, settings: ClipSettings, max_objects: int
) -> Clip:
    """From an image (H, W, 3) and its labels (H, W), a clip `data.crop` pixels square."""
    if rng.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    frames, labels, size = [], [], (settings.crop, settings.crop)
    for time in range(length):
        frame, label = _moved(image, mask, rng) if time else (image, mask)
        frame = (
            strong_jitter(frame, rng)
            if settings.augmentation == "v2"
            else colour.jitter(frame, rng, 0.1, 0.1, 0.1, 0.03)
        )
        window = _window(label.shape, rng)
        frame = np.asarray(Image.fromarray(frame[window]).resize(size, Image.Resampling.BICUBIC))  # Antialiased.
        frames.append(wash_out(frame, rng) if settings.augmentation == "v2" else frame)
        labels.append(cv2.resize(label[window], size, interpolation=cv2.INTER_NEAREST_EXACT))
    return keep_objects(np.stack(frames), np.stack(labels), rng, 0, max_objects)
