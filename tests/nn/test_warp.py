from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.nn.cost_volume import cost_volume
from jaxtrain.nn.layers import ChannelUpsampling
from jaxtrain.nn.resize import bilinear
from jaxtrain.nn.warp import warp
from tests.support import reference

VALUES = reference("video/flow_ops.npz")
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def test_the_warp_its_mask_and_its_gradients():
    (warped, mask), pull = jax.vjp(jax.jit(warp), VALUES["image"], VALUES["flow"])
    close(warped, VALUES["warped"])
    close(mask, VALUES["mask"])
    for gradient, name in zip(pull((VALUES["cotangent"], jnp.zeros_like(mask))), ("image", "flow"), strict=True):
        close(gradient, VALUES[f"grad_{name}"])


@given(st.integers(-30, 30), st.integers(-30, 30))
def test_a_whole_shift_moves_pixels_and_leaves_zeros(x, y):
    image = VALUES["image"]
    warped, _ = jax.jit(warp)(image, np.full((*image.shape[:3], 2), (x, y), np.float32))
    close(warped, np.pad(image, ((0, 0), (30, 30), (30, 30), (0, 0)))[:, 30 + y :, 30 + x :][:, :16, :24])


@pytest.mark.parametrize("stride", [1, 2])
def test_the_cost_volume(stride):
    close(cost_volume(VALUES["corr_a"], VALUES["corr_b"], stride), VALUES[f"corr_stride{stride}"])


def test_resizing_and_learned_upsampling():
    x, layer = VALUES["resize_in"], ChannelUpsampling()
    close(bilinear(x, (12, 16), aligned=False), VALUES["resize_up2"])
    close(bilinear(x, (3, 4), aligned=False), VALUES["resize_down2"])
    close(bilinear(x, (12, 16), aligned=True), VALUES["resize_corners"])
    kernel = VALUES["upconv_kernel"].transpose(1, 2, 0)[:, :, None]
    close(layer.apply({"params": {"kernel": kernel}}, x), VALUES["upconv_out"])
    close(layer.init_with_output(jax.random.key(0), x)[0][:, 1:-1, 1:-1], VALUES["resize_up2"][:, 1:-1, 1:-1])
