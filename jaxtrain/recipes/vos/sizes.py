"""The size at which masks are written and scored, and resizing to it."""

import math

import numpy as np
from PIL import Image

from jaxtrain.nn.resize import nearest_indices

Size = tuple[int, int]  # Height and width.


def output_size(frame_shape: tuple[int, ...], height: int) -> Size:
    """Scales a frame's size to `height`, or keeps it if that is 0."""
    frame_height, frame_width = frame_shape[:2]
    return (height, math.ceil(height * frame_width / frame_height)) if height else (frame_height, frame_width)


def resize_nearest(image: np.ndarray, size: Size) -> np.ndarray:
    """Resizes labels (H, W) or a frame (H, W, 3) as PyTorch's `nearest` does."""
    if image.shape[:2] == size:
        return image
    return image[nearest_indices(image.shape[0], size[0])][:, nearest_indices(image.shape[1], size[1])]


def at_height(image: np.ndarray, height: int) -> np.ndarray:
    return resize_nearest(image, output_size(image.shape, height))


def resize_smoothly(values: np.ndarray, size: Size) -> np.ndarray:
    """Resizes (H, W) to float32, bilinearly and with antialiasing."""
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size[::-1], Image.Resampling.BILINEAR))
