"""The networks, losses and metrics beside the original's."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxtrain
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.superres import losses, metrics
from jaxtrain.recipes.superres.model import ModelOutput, ModelSettings, Networks, make_networks
from jaxtrain.recipes.superres.predict import Restorer
from jaxtrain.trees import named_leaves, with_leaves
from tests.support import reference

VALUES = reference("superres/image_metrics.npz")


def published(presets="", settings=None):
    config = jaxtrain.load_config(
        f"superres:published,{presets}", {"data.channels": 3, "precision": "fp32"} | (settings or {})
    )
    return config, variable_shapes(unresolved_task(config))


@pytest.mark.parametrize(
    ("model", "width", "count"),
    [("unet", 16, 1_939_667), ("agunet", 16, 1_983_911), ("unet", 64, 31_025_987), ("agunet", 64, 31_725_191)],
)
def test_parameter_counts(model, width, count):
    assert sum(x.size for x in jax.tree.leaves(published(model, {"model.width": width})[1])) == count


def test_the_gated_unet_gives_the_originals_logits():
    values = reference("superres/attention_unet.npz")
    config, shapes = published("agunet", {"model.width": 4, "data.size": [10, 14]})
    weights = {name: values[name.removeprefix("params.model.").replace(".", "__")] for name in named_leaves(shapes)}
    weights |= {name: x.swapaxes(2, 3) for name, x in weights.items() if name.endswith("upconv.kernel")}
    networks = make_networks(ModelSettings.from_config(config))
    restore = jax.jit(lambda *arguments: networks.apply(*arguments, method=Networks.restore))
    np.testing.assert_allclose(
        restore(with_leaves(shapes, weights), values["input"]).logits, values["logits"], atol=1e-4
    )


@pytest.mark.parametrize(
    ("presets", "settings", "shapes"),
    [
        ("dcgan", {}, {"conv0": (3, 3, 3, 64), "conv1": (3, 3, 64, 128), "out": (3, 3, 128, 1), "dense": (14 * 14, 1)}),
        (
            "dcgan,mlp",
            {"critic.blocks": 9, "critic.width": 2, "data.size": [12, 64]},
            {"conv0": (3, 3, 3, 2), "conv1": (3, 3, 2, 4), "out": (3, 3, 4, 1), "dense": (1 * 14, 1)},
        ),
        ("dense,identity", {}, {"dense": (64 * 64 * 3, 1)}),
    ],
)
def test_the_critics_layers(presets, settings, shapes):
    critic = published(presets, settings)[1]["params"]["critic"]
    assert {name: layer["kernel"].shape for name, layer in critic.items()} == shapes


@pytest.mark.parametrize("name", ["bce", "mse", "mae", "ssim"])
def test_the_losses(name):
    criterion = losses.load_criterion(name)
    found = criterion(ModelOutput(VALUES["prediction"], VALUES["logits"]), VALUES["target"]).mean()
    assert found == pytest.approx(1 - VALUES[name] if name == "ssim" else VALUES[name], abs=1e-5)


def test_the_adversarial_terms():
    config, _ = published("dense,identity", {"data.size": [24, 28], "loss.name": "mse"})
    settings = losses.LossSettings.from_config(config)
    output, target = VALUES["prediction"], VALUES["target"]
    kernel = np.random.default_rng(0).normal(0, 0.05, (output[0].size, 1)).astype(np.float32)
    variables = {"params": {"critic": {"dense": {"kernel": kernel, "bias": np.zeros(1, np.float32)}}}}
    real, fake = (expit(x.reshape(3, -1) @ kernel)[:, 0] for x in (target, output))
    found = losses.critic_terms(settings, variables, output, target)["loss"]
    np.testing.assert_allclose(found, -(np.log(real) + np.log(1 - fake)) / 2, rtol=1e-4)
    found = losses.model_terms(settings, variables, ModelOutput(output, None), target)["loss"].mean()
    assert found == pytest.approx(VALUES["mse"] + 0.1 * (1 - fake.mean()), rel=1e-4)


def test_the_metrics_of_a_volume_and_of_separate_images():
    as_one = metrics.average([metrics.measure(VALUES["prediction"], VALUES["target"])])
    expected = {name: VALUES[name].item() for name in ("mae", "nmse", "ssim")} | {
        "psnr": VALUES["psnr_batch_eps"].item()
    }
    assert as_one == pytest.approx(expected, rel=1e-5)
    apart = metrics.average(list(map(metrics.measure, VALUES["prediction"][:, None], VALUES["target"][:, None])))
    with_epsilon = -10 * np.log10(10 ** (-VALUES["psnr_per_image"] / 10) + 1e-6)
    assert apart == pytest.approx(expected | {"psnr": with_epsilon.mean()}, rel=1e-5)


@pytest.mark.parametrize(("stride", "channels"), [(0, 3), (3, 1), (99, 3)])
@pytest.mark.parametrize("shape", [(2, 21, 8, 3), (1, 3, 30, 3)])
def test_stitching_covers_any_size(shape, stride, channels):
    settings = {"data.size": [8, 8], "data.channels": channels, "test.stride": stride}
    slices = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_allclose(Restorer(published("identity", settings)[0]).restore_scan({}, slices), slices, atol=1e-6)


@pytest.mark.slow
def test_both_losses_share_one_forward_pass():
    small = {"model.width": 2, "model.levels": 2, "model.activation": "relu", "data.size": [16, 16], "steps": 9}
    config, shapes = published("agunet,dcgan", small)
    plan = jaxtrain.Plan.from_config(unresolved_task(config), config)
    state = jax.eval_shape(partial(jaxtrain.init_state, plan), shapes)
    batch = dict.fromkeys(("input", "target"), np.zeros((2, 16, 16, 3), np.float32))
    program = jax.jit(partial(jaxtrain.train_step, plan)).lower(state, batch).compile().as_text()
    last_layers = [line for line in program.splitlines() if " convolution(" in line and "up0._conv_norm/conv2" in line]
    assert sum("transpose(" not in line for line in last_layers) == 1
