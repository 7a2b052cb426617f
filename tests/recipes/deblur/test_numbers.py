import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.deblur.model import adapt_tensors
from jaxtrain.recipes.deblur.network import PVDNet
from jaxtrain.recipes.deblur.pixel_volume import pixel_volume, to_grey
from tests.support import count_parameters, noise, reference, tame_noise


def test_the_pixel_volume():
    values = reference("video/flow_ops.npz")
    volume = jax.jit(pixel_volume)(to_grey(values["pv_previous"]), values["flow"], to_grey(values["pv_current"]))
    np.testing.assert_allclose(volume, values["pixel_volume"], atol=1e-5)


@pytest.mark.parametrize(("preset", "count"), [("published", 5_132_579), ("large", 17_979_811)])
def test_the_parameter_counts(preset, count):
    assert count_parameters(variable_shapes(unresolved_task(jaxtrain.load_config(f"deblur:{preset}")))) == count


def test_pvdnet_has_the_originals_output():
    frames = np.stack([noise(name, (1, 16, 24, 3)) for name in ("previous", "current", "next")], 1)
    inputs = noise("volume", (1, 16, 24, 25)), frames
    variables = tame_noise(jax.eval_shape(PVDNet().init, jax.random.key(0), *inputs))
    expected = reference("video/networks.npz")["restored"]
    np.testing.assert_allclose(jax.jit(PVDNet().apply)(variables, *inputs), expected, atol=1e-4)


def test_an_aligned_network_starts_neutral_and_can_take_a_neighbour():
    inputs = noise("volume", (1, 8, 8, 25)), noise("frames", (1, 3, 8, 8, 3))
    network = PVDNet(4, 4, 1, aligned=True, start_neutral=True)
    variables = jax.tree.map(
        lambda x: np.zeros(x.shape, np.float32), jax.eval_shape(network.init, jax.random.key(0), *inputs)
    )
    restore = jax.jit(network.apply)
    np.testing.assert_array_equal(restore(variables, *inputs), np.float32(inputs[1][:, 1]))
    variables["params"]["end"]["bias"][4] = 0.25
    np.testing.assert_allclose(restore(variables, *inputs), inputs[1][:, 2], atol=1e-6)


def test_the_originals_file_fills_both_networks():
    tensors = dict.fromkeys(["PVDNet.d0.weight", "BIMNet.moduleFeatures.moduleOne.0.bias", "d1.0.bias"])
    assert list(adapt_tensors(tensors)) == ["d0.weight", "flow.params.moduleFeatures.moduleOne.0.bias", "d1.0.bias"]
