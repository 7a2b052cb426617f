from functools import partial

import jax
import numpy as np
import pytest

from jaxtrain.nn.deformable import deformable_conv
from tests.support import reference

VALUES = reference("track/deform_conv.npz")
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


@jax.jit
def with_gradients(*inputs):
    def as_in_torchvision(x, offset, mask, weight, bias):
        x, offset, mask = (array.transpose(0, 2, 3, 1) for array in (x, offset, mask))
        y = deformable_conv(x, offset.reshape(*mask.shape, 2), mask, weight.transpose(2, 3, 1, 0)) + bias
        return y.transpose(0, 3, 1, 2)

    y, pull = jax.vjp(as_in_torchvision, *inputs)
    return y, pull(VALUES["cotangent"])


def test_values_and_gradients_are_torchvisions():
    names = ("x", "offset", "mask", "weight", "bias")
    y, gradients = with_gradients(*(VALUES[name] for name in names))
    close(y, VALUES["y"])
    for name, gradient in zip(names, gradients, strict=True):
        close(gradient, VALUES[f"grad_{name}"], err_msg=name)


def test_offsets_of_zero_have_torchvisions_gradient():
    y, gradients = with_gradients(VALUES["x"], 0 * VALUES["offset"], VALUES["mask"], VALUES["weight"], VALUES["bias"])
    close(y, VALUES["y_zero_offset"])
    close(gradients[1], VALUES["grad_zero_offset"])


@pytest.mark.parametrize("far", [-1e30, 1e30])
def test_samples_far_outside_are_zero(far):
    y, _ = with_gradients(VALUES["x"], far + VALUES["offset"], VALUES["mask"], VALUES["weight"], 0 * VALUES["bias"])
    assert not y.any()
