"""The size at which masks are written and scored."""

import math

import numpy as np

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
