import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.recipes.vos.aot import losses
from jaxtrain.recipes.vos.aot.model import full_size_logits
from tests.support import reference

CASE = reference("vos/losses.npz")


@jax.jit
def both(logits, step):
    logits = full_size_logits(jnp.moveaxis(logits, -1, 1), CASE["obj_nums"], logits.shape[1:3], aligned=True)
    return losses.cross_entropy_and_jaccard(logits, CASE["labels"], losses.hard_pixel_fraction(step, 50_000, 0.15))


def cross_entropy(logits, step):
    return both(logits, step)[0]


def test_bootstrapped_cross_entropy():
    np.testing.assert_allclose([cross_entropy(CASE["logits"], step) for step in CASE["steps"]], CASE["ce"], atol=1e-5)
    gradient = jax.grad(lambda logits: cross_entropy(logits, 25_000).sum())(CASE["logits"])
    np.testing.assert_allclose(gradient, CASE["ce_grad_at_25000"], atol=1e-5)


def test_soft_jaccard():
    jaccard = jax.jit(lambda logits: both(logits, 0)[1])
    np.testing.assert_allclose(jaccard(CASE["logits"]), CASE["jaccard"], atol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda x: jaccard(x).sum())(CASE["logits"]), CASE["jaccard_grad"], atol=1e-5)


def test_iou_is_over_whole_masks_and_ignores_void():
    labels = np.array([[[1, 1, 0, 0], [2, 0, 0, 255]]], np.uint8)
    predicted = np.array([[[1, 0, 0, 0], [0, 0, 2, 1]]], np.uint8)
    assert losses.mean_iou(predicted, labels, np.array([2]), 10)[0] == pytest.approx((1 / 2 + 0) / 2, abs=1e-5)
