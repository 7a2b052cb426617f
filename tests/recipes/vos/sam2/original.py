"""The published tiny weights, and the inputs that the reference values were computed from."""

from functools import cache

import jax
import numpy as np
import pytest
from PIL import Image

from jaxtrain import UsageError, load_config
from jaxtrain.recipes.vos.sam2.model import ARCHITECTURES, Sam2
from jaxtrain.recipes.vos.sam2.published import published_variables
from tests.support import real_data

TINY = Sam2(ARCHITECTURES["tiny"])


def shapes_of(model):
    return jax.eval_shape(model.random_variables, jax.random.key(0))


@cache
def tiny_variables():
    try:
        return jax.device_put(published_variables(load_config("vos:sam2_tiny").model.pretrained, shapes_of(TINY)))
    except UsageError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip("needs facebook/sam2.1-hiera-tiny from the Hugging Face hub")


def read(name):
    """Reads a frame or a mask of the real data. None is a black frame."""
    if name is None:
        return np.zeros((480, 854, 3), np.uint8)
    data_set, _, path = name.partition("/")
    return np.asarray(Image.open(real_data(data_set) / path))


def sample(maps):
    """Keeps six rows and columns of (..., side, side, channels), and every third channel if there are more than 4."""
    maps = np.asarray(maps)
    kept = np.arange(6) * (maps.shape[-2] - 1) // 5
    return maps[..., kept, :, :][..., kept, :][..., :: 3 if maps.shape[-1] > 4 else 1]


def as_grid(tokens):
    side = round(tokens.shape[-2] ** 0.5)
    return np.asarray(tokens).reshape(side, side, -1)
