import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.config.settings import settings_from
from jaxtrain.data.images import write_picture
from jaxtrain.data.labelled.targets import SEPARATOR
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.engine.parallel import data_parallel
from jaxtrain.nn.classifier import Classifier
from jaxtrain.recipes.classify import metrics
from jaxtrain.recipes.classify.losses import LossSettings
from jaxtrain.recipes.classify.mixing import MixSettings, mix_batch
from jaxtrain.recipes.classify.predict import Predictor, read_predictions
from jaxtrain.recipes.classify.probe import ridge_regression
from jaxtrain.trees import named_leaves, with_leaves
from tests.support import read_rows, reference

pytestmark = pytest.mark.slow

THOUSAND = {"data.classes": [str(number) for number in range(1000)]}


@pytest.mark.parametrize(
    ("model", "count"), [("resnet18", 11_689_512), ("resnet34", 21_797_672), ("resnet50", 25_557_032)]
)
def test_the_networks_have_torchvisions_sizes(model, count):
    shapes = variable_shapes(unresolved_task(jaxtrain.load_config(f"classify:{model}", THOUSAND)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count


@pytest.mark.parametrize("model", ["resnet18", "resnet50"])
def test_hub_weights_give_timms_logits(model):
    task = unresolved_task(jaxtrain.load_config(f"classify:{model},finetune", THOUSAND))
    try:
        variables = with_leaves(variable_shapes(task), task.pretrained(variable_shapes(task)))
    except jaxtrain.UsageError as error:
        if "Cannot get" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")
    images = np.random.default_rng(0).standard_normal((2, 96, 80, 3), np.float32)
    logits, _ = jax.jit(Classifier(model, 1000).apply)(variables, images)
    np.testing.assert_allclose(logits, reference("classify/logits.npz")[model], atol=1e-3)


@pytest.mark.parametrize(
    ("init", "std"), [("xavier", (4 / 9 / 96) ** 0.5), ("he", 1 / 12), ("lecun", 288**-0.5), ("orthogonal", 288**-0.5)]
)
def test_initialisers(init, std):
    task = unresolved_task(jaxtrain.load_config("classify:smoke", {"model.init": init}))
    kernel = jax.jit(lambda key: named_leaves(task.init(key))["params.layer3.0.conv1.kernel"])(jax.random.key(0))
    assert kernel.std() == pytest.approx(std, rel=0.03)
    columns = kernel.reshape(288, 64)
    assert np.allclose(columns.T @ columns, np.eye(64), atol=1e-4) == (init == "orthogonal")


@pytest.mark.parametrize("mode", ["batch", "pair", "element"])
def test_mixing_shares_targets_as_it_shares_pixels_on_any_devices(mode):
    config = jaxtrain.load_config("classify", {"mix.mixup": 1.0, "mix.cutmix": 1.0, "mix.mode": mode})
    settings = settings_from(MixSettings, config.mix)
    images, targets = jnp.broadcast_to(jnp.eye(8)[:, None, None], (8, 10, 12, 8)), jnp.eye(8)

    def mix(images, targets, keys, shared, axis=None):
        return mix_batch(settings, images, targets, jaxtrain.Context(0, keys, shared, axis=axis))

    alone, spec = jax.jit(mix), P(data_parallel.AXIS)
    split = jax.jit(
        jax.shard_map(
            lambda *x: mix(*x, data_parallel.AXIS),
            mesh=data_parallel.all_devices(),
            in_specs=(spec, spec, spec, P()),
            out_specs=spec,
            check_vma=False,
        )
    )
    shares, cuts = [], []
    for key in jax.random.split(jax.random.key(0), 30):
        pixels, soft = jax.device_get(alone(*(inputs := (images, targets, jax.random.split(key, 8), key))))
        np.testing.assert_allclose(pixels.mean((1, 2)), soft, atol=1e-5)
        np.testing.assert_allclose(split(*inputs)[0], pixels, atol=1e-6)
        np.testing.assert_allclose(soft.diagonal() + soft[:, ::-1].diagonal(), 1, atol=1e-5)
        shares.append(soft.diagonal())
        cuts.append(np.isin(pixels[0], (0, 1)).all())
    shares = np.array(shares)
    assert np.allclose(shares, shares[:, :1]) == (mode == "batch")
    assert np.allclose(shares, shares[:, ::-1]) == (mode != "element")
    assert 0.25 < np.mean(cuts) < 0.75


def test_scores():
    predicted, targets = np.array([0, 0, 1, 2]), np.array([0, 1, 1, 1])
    assert metrics.macro_f1(predicted, targets) == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)
    assert metrics.accuracy(np.array([[1, 0], [1, 1]]), np.array([[1, 0], [0, 1]])) == 0.5
    assert (metrics.rounded_ratio(2, 3), metrics.rounded_ratio(0, 0)) == (0.667, 0)


def test_test_time_batch_norm_looks_at_the_batch_and_only_then():
    images = np.random.default_rng(0).integers(0, 255, (4, 12, 12, 3), np.uint8)
    for by_batch in (False, True):
        config = jaxtrain.load_config("classify:smoke", {"test.batch_statistics": by_batch, "data.classes": ["a", "b"]})
        variables = jax.tree.map(
            lambda x: np.random.default_rng(1).uniform(0, 0.1, x.shape), variable_shapes(unresolved_task(config))
        )
        predict = Predictor(config)
        assert np.allclose(predict(variables, images)[:2], predict(variables, images[:2]), rtol=1e-5) != by_batch


LABELS = {
    "binary": lambda red, blue: ["=red" if red else "dark"],
    "multilabel": lambda red, blue: ["|".join(["=red"] * red + ["blue"] * blue)],
    "regression": lambda red, blue: [str(red - 0.5), str(-2 * blue)],
}


@pytest.mark.parametrize("kind", LABELS)
def test_each_kind_learns_from_a_table_and_its_predictions_score_like_its_evaluation(tmp_path, kind):
    rng, rows = np.random.default_rng(0), []
    for index in range(20):
        red, blue = index % 2, index // 2 % 2
        write_picture(
            tmp_path / f"images/={index}.png",
            (rng.integers(0, 60, (12, 12, 3)) + np.array([red, 0, blue]) * 150).astype(np.uint8),
        )
        rows.append(",".join([f"={index}", *LABELS[kind](red, blue)]))
    for split, part in (("train", rows[:12]), ("test", rows[12:])):
        (tmp_path / f"{split}.csv").write_text("\n".join(part))
    run = f"--workdir={tmp_path}/run"
    assert (
        main(
            [
                "--config=classify:smoke",
                run,
                f"--config.data.kind={kind}",
                f"--config.data.root={tmp_path}",
                "--config.steps=80",
            ]
        )
        == 0
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["value"] < summary["baseline"] / 2 if kind == "regression" else summary["value"] == 1
    assert any(f"epoch/{summary['metric']}" in row for row in read_rows(tmp_path / "run"))

    assert main(["--mode=predict", run, f"--output={tmp_path}/out"]) == 0
    assert (tmp_path / "out/predictions.csv").read_text().startswith("'=12,")
    assert main(["--mode=score", run, f"--input={tmp_path}/out", f"--output={tmp_path}/score.json"]) == 0
    assert json.loads((tmp_path / "score.json").read_text())[summary["metric"]] == pytest.approx(
        summary["value"], abs=1e-4
    )

    (tmp_path / "train.csv").unlink()  # The classes travel with the weights.
    flags = [
        "--config=classify:smoke",
        f"--config.data.kind={kind}",
        f"--config.data.root={tmp_path}",
        f"--weights={tmp_path}/run",
    ]
    assert (
        main(
            [
                "--mode=predict",
                *flags,
                f"--input={tmp_path}/images/=13.png",
                f"--output={tmp_path}/one",
                "--config.test.number_classes_from=1",
            ]
        )
        == 0
    )
    assert (tmp_path / "one/predictions.csv").read_text().startswith("'=13.png," + "1" * (kind == "binary"))


def test_a_probe_trains_only_the_last_layer_and_predictions_have_confidences(tmp_path):
    config = jaxtrain.load_config("classify:smoke", {"model.probe": True, "steps": 3, "schedule.warmup_ratio": 0.0})
    first = named_leaves(jax.device_get(jaxtrain.train(config, tmp_path / "run").variables))
    config.steps = 6
    later = named_leaves(jaxtrain.train(config, tmp_path / "run").variables)
    assert [name for name in first if (first[name] != later[name]).any()] == ["params.fc.bias", "params.fc.kernel"]

    def rows(name, top_k):
        output = jaxtrain.predict(tmp_path / "run", overrides={"test.top_k": top_k}, output=tmp_path / name)
        return [line.split(",") for line in (output / "predictions.csv").read_text().splitlines()]

    for short, full in zip(rows("short", 0), rows("full", 10), strict=True):
        probabilities = list(map(float, full[2::2]))
        assert (short, len(set(full[1::2]))) == (full[:2], 10)
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1, abs=1e-3)

    config.update(steps=3, leave_out=["fc.*"])
    refitted = named_leaves(jaxtrain.train(config, tmp_path / "from weights", tmp_path / "run").variables)
    np.testing.assert_allclose(refitted["params.fc.kernel"], first["params.fc.kernel"], atol=1e-4)


@pytest.mark.parametrize(
    "table",
    [
        "x,1,,1\ny,,1,1\nz,,1\n",
        "x,1.0,0.0,1.0\ny,0.0,1.0,1.0\nz,0.0,1.0,0.0\n",
        "x,a|c,a,1.0,c,0.9\ny,b|c,b,1.0,c,1.0\nz,b,b,0.7,a,0.0\n",
    ],
)
def test_multilabel_predictions_read_alike_as_columns_and_with_confidences(table, tmp_path):
    (tmp_path / "predictions.csv").write_text(table.replace("|", SEPARATOR))
    config = jaxtrain.load_config("classify", {"data.kind": "multilabel", "data.classes": list("abc")})
    assert read_predictions(config, tmp_path, list("xyz")).tolist() == [[1, 0, 1], [0, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize("kind", ["multiclass", "binary", "regression"])
def test_the_probes_regression_recovers_a_linear_rule(kind):
    rng = np.random.default_rng(0)
    features = 3 + rng.normal(size=(400, 6))
    scores = (features - 3) @ rng.normal(size=(6, 1 if kind == "binary" else 3))
    targets = metrics.to_predictions(kind, scores)
    config = jaxtrain.load_config("classify", {"data.kind": kind, "data.classes": list("abc")})
    kernel, bias = ridge_regression(LossSettings.from_config(config), features[:300], targets[:300])
    predicted = metrics.to_predictions(kind, features[300:] @ kernel + bias)
    assert np.isclose(predicted, targets[300:], atol=0.01).mean() > 0.85
