import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from jaxtrain.nn.image_quality import psnr, ssim
from tests.support import reference


def test_ssim_and_its_gradient_equal_the_reference():
    values = reference("superres/image_metrics.npz")
    prediction, target = values["prediction"], values["target"]
    np.testing.assert_allclose(ssim(prediction, target), values["ssim_per_image"], atol=1e-5)
    assert ssim(prediction[:, :8], target[:, :8]).mean() == pytest.approx(values["ssim_8_rows"], abs=1e-5)
    gradient = jax.jit(jax.grad(lambda x: ssim(x, target).mean()))(prediction)
    np.testing.assert_allclose(gradient, values["ssim_grad"], atol=1e-6)
    assert (psnr(values["mse"]), psnr(0)) == pytest.approx((values["psnr_batch_eps"].item(), 60))


@given(st.integers(11, 30), st.integers(11, 30), st.integers(1, 4), st.floats(0, 0.5))
def test_ssim_equals_scikit_images(height, width, channels, spread):
    rng = np.random.default_rng(0)
    truth = rng.random((height, width, channels))
    image = truth + spread * rng.standard_normal(truth.shape)
    settings = {"channel_axis": 2, "data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    assert ssim(image, truth) == pytest.approx(structural_similarity(image, truth, **settings))
