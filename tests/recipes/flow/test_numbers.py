from functools import partial

import jax
import numpy as np
import pytest

from jaxtrain.nn.liteflownet import LiteFlowNet
from jaxtrain.nn.resize import bilinear
from jaxtrain.recipes.flow.losses import STUDENT_PAIRINGS, LossSettings, student_terms
from tests.support import count_parameters, noise, reference, tame_noise

VALUES = reference("video/flow_losses.npz")
SHARP = np.stack([VALUES["sharp_current"], VALUES["sharp_previous"]], 1)
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def test_liteflownet_has_the_originals_parameters_and_flow():
    frames = [jax.nn.sigmoid(noise(name, (1, 64, 96, 3))) for name in ("first", "second")]
    shapes = jax.eval_shape(LiteFlowNet().init, jax.random.key(0), *frames)
    assert count_parameters(shapes) == 5_381_969
    flows = jax.jit(partial(LiteFlowNet().apply, pairs=[(0, 1)], method="by_level"))(tame_noise(shapes, 1.4), frames)
    close(flows[0], reference("video/networks.npz")["flow"], atol=1e-4)


def loss_terms(half_size_flows, **settings):
    upsample = partial(bilinear, size=(16, 24), aligned=False)
    flows = {pairing: upsample(flow) for pairing, flow in half_size_flows.items()}
    return student_terms(LossSettings(**settings), flows, upsample(VALUES["flow_teacher"]), SHARP)


@pytest.mark.parametrize("mode", STUDENT_PAIRINGS)
def test_each_mode_has_the_originals_terms_and_gradients(mode):
    def total(half_size_flows):
        terms = loss_terms(half_size_flows, name=mode, masked_target=False)
        return sum(terms.values()), terms

    half_size_flows = {pairing: VALUES[f"flow_{pairing}"] for pairing in STUDENT_PAIRINGS[mode]}
    (value, terms), gradients = jax.jit(jax.value_and_grad(total, has_aux=True))(half_size_flows)
    actual = terms | {"total": value} | {f"grad_{pairing}": x for pairing, x in gradients.items()}
    assert {f"{mode}__{name}" for name in actual} == {key for key in VALUES if key.startswith(f"{mode}__")}
    for name, x in actual.items():
        close(x, VALUES[f"{mode}__{name}"], err_msg=name)


def test_the_masked_target():
    terms = loss_terms({x: VALUES[f"flow_{x}"] for x in STUDENT_PAIRINGS["image"]}, name="image", masked_target=True)
    assert len(terms) == 4
    for name, x in terms.items():
        close(x, VALUES[f"masked_target__{name}"])


def test_flow_that_leaves_the_frame_has_a_finite_loss():
    terms = loss_terms({"ss": np.full((2, 8, 12, 2), 1e3, np.float32)}, name="image_ss", masked_target=False)
    assert np.isfinite(list(terms.values())).all()
