import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.data.labelled.source import LabelledImages
from jaxtrain.engine.build import build
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.recipes.invert import features, losses, statistics
from jaxtrain.recipes.invert.settings import InversionSettings
from tests.support import read_rows

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)


def smoke(**settings):
    return build(jaxtrain.load_config("invert:smoke", {f"loss.{key}": value for key, value in settings.items()}))


@pytest.mark.parametrize("std", [False, True])
def test_the_distance_by_class_leaves_out_absent_classes(std):
    settings = InversionSettings.from_config(smoke(by_class=True).config)
    labels = np.array([7, 2, 7, 2, 2])
    maps, targets = {"x": RNG.normal(1, 2, (5, 3, 3, 4))}, {"x": RNG.uniform(1, 2, (2, 10, 4))}
    spread, distances = np.sqrt if std else np.asarray, []
    for label in (2, 7):
        x, (mean, variance) = maps["x"][labels == label].reshape(-1, 4), targets["x"][:, label]
        distances.append(np.linalg.norm(x.mean(0) - mean) + np.linalg.norm(spread(x.var(0)) - spread(variance)))
    distance = losses.statistics_distance(statistics.sum_features(settings, maps, labels), targets, std)
    assert distance == pytest.approx(np.mean(distances), rel=1e-5)


def test_the_prior_and_its_gradient_at_zero():
    image = np.zeros((1, 2, 2, 3), np.float32)
    assert not jax.grad(losses.image_prior)(image).any()
    image[0, 0, 0, 0] = 4
    assert losses.image_prior(image) == pytest.approx(4 + 4 + 4 + 0 + 1 + 3**0.5)


@pytest.mark.parametrize(
    ("choice", "maps"),
    [
        ("none", 0),
        ("last", 1),
        ("all", 10),
        ("untrained", 10),
        ("projections", 1),
        ("relu_projections", 1),
        ("combined", 11),
    ],
)
def test_with_each_choice_of_features_the_training_set_matches_its_own_statistics(choice, maps):
    task, config = smoke(features=choice)
    settings = InversionSettings.from_config(config)
    variables = jax.tree.map(lambda x: RNG.uniform(0, 0.1, x.shape).astype(np.float32), variable_shapes(task))
    variables = task.prepare(variables)
    batch = next(LabelledImages.of_split(config.data, "train").batches(20))

    @jax.jit
    def distance(images):
        _, feature_maps = features.logits_and_features(settings, variables, imagenet_normalise(images))
        sums = statistics.sum_features(settings, feature_maps, batch["target"])
        return losses.statistics_distance(sums, variables["targets"])

    assert len(variables["targets"]) == maps
    assert distance(batch["image"]) <= 1e-3 * distance(batch["image"] // 2)


@pytest.mark.xdist_group("invert:smoke")
def test_reconstruction_improves_on_its_input_and_needs_its_networks_only_once(tmp_path):
    run = f"--workdir={tmp_path}/run"
    assert main(["--config=invert:smoke,reconstruct", run, "--config.precision=fp32", "--config.stop_at=1"]) == 0
    for name in ("classifier", "judge"):
        (tmp_path / "run" / name).rename(tmp_path / name)
    assert main([run, "--config.stop_at=0"]) == 0
    last = read_rows(tmp_path / "run")[-1]
    assert last["eval/psnr"] > last["eval/input_psnr"]
    assert not (tmp_path / "run/judge").exists()
    assert {path.name for path in tmp_path.glob("run/pictures/history/*30.jpg")} == {
        "main_000030.jpg",
        "terms_000030.jpg",
    }
    other = ["--config=invert:smoke", f"--config.judge.weights={tmp_path}/judge", "--config.data.classes=a,b"]
    assert main([*other, f"--workdir={tmp_path}/other"]) == 2
    assert not (tmp_path / "other").exists()
    assert main(["--mode=predict", run, f"--output={tmp_path}/out"]) == 0
    assert len(list(tmp_path.glob("out/corrected/*.png"))) == 10
