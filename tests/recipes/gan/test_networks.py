"""The networks beside the originals'."""

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.nn.backbones.inception import FidInception
from jaxtrain.patterns import matches
from jaxtrain.recipes.gan import metrics
from jaxtrain.recipes.gan.model import Gan, ModelSettings, make_model
from jaxtrain.recipes.gan.penalty import gradient_penalty
from jaxtrain.trees import named_leaves
from jaxtrain.weights.torch_layout import from_torch
from tests.support import named_noise, noise, reference

NARROW = {"precision": "fp32", "model.widest": 8, "model.latent_size": 8}
CASES = {
    "sle": NARROW | {"data.size": 512, "data.colours": "rgba", "model.attention": [], "model.logit_side": 5},
    "global_context": NARROW
    | {"data.size": 128, "data.colours": "grey", "model.attention": [16], "model.antialias": True},
}


def shapes_of(version, settings):
    config = jaxtrain.load_config(f"gan:published,{version}", settings)
    return config, variable_shapes(unresolved_task(config))


def counter(version, size, attention=(), logit_side=5):
    settings = {"data.size": size, "model.attention": list(attention), "model.logit_side": logit_side}
    params = named_leaves(shapes_of(version, settings)[1]["params"])
    return lambda *patterns: sum(x.size for name, x in params.items() if matches(name, patterns))


@pytest.mark.parametrize(
    ("size", "sle", "spatial_gates", "global_context", "discriminator"),
    [
        (32, 11_550_467, 999, 11_550_467, 8_807_626),
        (128, 16_494_723, 1_665, 12_302_756, 9_679_050),
        (256, 17_583_747, 1_998, 12_343_861, 9_721_546),
        (1024, 17_912_960, 2_188, 12_345_804, 10_505_875),
    ],
)
def test_parameter_counts(size, sle, spatial_gates, global_context, discriminator):
    count = counter("sle", size)
    assert (count("generator.*"), count("generator.spatial_gate*")) == (sle + spatial_gates, spatial_gates)
    assert count("discriminator.*", "decoders.*") == discriminator
    assert counter("global_context", size)("generator.*") == global_context


def test_parameter_counts_with_attention_and_one_logit():
    count = counter("global_context", 256, attention=[32], logit_side=1)
    assert count("generator.*") == 12_343_861 + 524_545
    assert count("discriminator.*", "decoders.*") - count("discriminator.attention32.*") == 11_818_698
    assert count("discriminator.attention32.*") > 0


@pytest.mark.parametrize("version", CASES)
def test_images_logits_reconstruction_and_penalty_are_the_originals(version):
    (config, shapes), expected = shapes_of(version, CASES[version]), reference(f"gan/{version}.npz")
    model, size = make_model(ModelSettings.from_config(config)), config.data.size

    @jax.jit
    def outcome(variables, latents, real):
        def discriminate(images):
            return model.apply(variables, images, method=Gan.discriminate)

        images, _ = model.apply(variables, latents, method=Gan.generate, mutable=["batch_stats"])
        logits, shape_logit, maps = discriminate(real)
        return {
            "images": images[:, :: size // 16 + 1, :: size // 16 + 1],
            "logits": logits,
            "shape_logit": shape_logit,
            "reconstruction": model.apply(variables, real, maps, 2, method=Gan.reconstruction_error),
            "penalty": gradient_penalty(discriminate, real, 1024.0),
        }

    real = 0.5 + 0.2 * noise("real", (2, size, size, expected["images"].shape[-1]))
    found = outcome(from_torch(shapes, named_noise(shapes), version), noise("latents", (2, 8)), real)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=2e-4, atol=2e-4 * np.abs(values).max(), err_msg=name)


def test_fid_takes_pytorch_fids_features_and_no_other_networks(tmp_path):
    tensors = named_noise(jax.eval_shape(FidInception().init, jax.random.key(0), np.zeros((1, 32, 32, 3))))
    test = jaxtrain.load_config("gan", {"test.inception": str(tmp_path / "inception.safetensors")}).test
    safetensors.numpy.save_file(tensors | {"fc.weight": np.zeros((1000, 2048), np.float32)}, test.inception)
    with pytest.raises(jaxtrain.UsageError, match="1008 outputs"):
        metrics.extractor_factory(test)()

    safetensors.numpy.save_file(tensors | {"fc.weight": np.zeros((1008, 2048), np.float32)}, test.inception)
    features = metrics.extractor_factory(test)()(np.float32(0.5 + 0.2 * noise("images", (1, 40, 40, 3))))
    expected = reference("gan/inception.npz")["features"]
    np.testing.assert_allclose(features, expected, atol=1e-4 * expected.max())
    assert (metrics.metric_name(test), metrics.metric_name(jaxtrain.load_config("gan").test)) == (
        "fid",
        "frechet_random",
    )


@pytest.mark.filterwarnings("ignore:Matrix is singular")
@given(st.integers(1, 40), st.integers(2, 80), st.integers(2, 80), st.integers(0, 99))
def test_the_frechet_distance_agrees_with_scipys_square_root(width, first, second, seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(rng.random(), 1, (count, width)) @ rng.random((width, width)) for count in (first, second))
    covariances = [np.atleast_2d(np.cov(x, rowvar=False)) for x in (a, b)]
    root = scipy.linalg.sqrtm(covariances[0] @ covariances[1]).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(sum(covariances) - 2 * root)
    assert metrics.frechet_distance(a, b) == pytest.approx(expected, rel=1e-4)
    assert metrics.frechet_distance(a, a[::-1]) == pytest.approx(0, abs=1e-8)
