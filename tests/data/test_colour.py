"""torchvision adjusts PIL images with PIL's enhancers, so those are the truth here."""

import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from jaxtrain.data import colour

IMAGE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


@pytest.mark.parametrize("factor", [0.6, 1.4])
@pytest.mark.parametrize(
    ("adjust", "enhancer"),
    [
        (colour.adjust_brightness, ImageEnhance.Brightness),
        (colour.adjust_contrast, ImageEnhance.Contrast),
        (colour.adjust_saturation, ImageEnhance.Color),
    ],
)
def test_blends_are_pils_and_saturate(adjust, enhancer, factor):
    expected = np.asarray(enhancer(Image.fromarray(IMAGE)).enhance(factor))
    np.testing.assert_allclose(adjust(IMAGE, factor).astype(int), expected, atol=2)


@pytest.mark.parametrize("turns", [-0.1, 0.1])
def test_hue_turns_round(turns):
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in IMAGE.reshape(-1, 3) / 255]
    expected = np.array([colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv]) * 255
    assert np.abs(colour.adjust_hue(IMAGE, turns).reshape(-1, 3) - expected).mean() < 2
