"""What every shipped config promises. It takes part through its list of `PRESETS`, and each that ends in `smoke`.

One whose `train/loss` is adversarial names, as `FALLING`, a metric that must fall instead.
"""

import runpy

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.config.loading import shipped_configs
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.parallel import data_parallel, spread
from jaxtrain.storage.checkpoint import read_checkpoint
from jaxtrain.storage.outputs import LEDGER
from tests.support import assert_workers_agree, learned, products, read_rows, traced_step


def declared(recipe):
    return runpy.run_path(str(shipped_configs()[recipe.partition(":")[0]]))


RECIPES = [
    pytest.param(spec, marks=[pytest.mark.xdist_group(spec), *[pytest.mark.slow] * (spec != "vos:smoke")])
    for name in shipped_configs()
    for spec in (f"{name}:{preset}" for preset in declared(name)["PRESETS"] if preset.endswith("smoke"))
]
NOT_DEPLOYED = ("invert:smoke", "reader:smoke", "speech:smoke", "track:smoke", "vos:sam2_smoke")
UNWATCHED = ["--config.eval_every=-1", "--config.picture_every=-1"]


def train(recipe, workdir, *flags):
    plain = [f"--config={recipe}", "--config.precision=fp32", "--config.log_every=1"]
    assert main([*plain, f"--workdir={workdir}", *flags]) == 0
    return np.array([[row["train/loss"], row["train/grad_norm"]] for row in read_rows(workdir)], float)


def falling(recipe, workdir):
    key = declared(recipe).get("FALLING", "train/loss")
    return [row[key] for row in read_rows(workdir)]


def float32_precisions(program):
    for operation in program.eqns:
        is_product = operation.primitive.name in ("dot_general", "conv_general_dilated")
        if is_product and all(x.aval.dtype == np.float32 for x in operation.invars):
            yield operation.params["precision"]
        for inner in jaxprs_in_params(operation.params):
            yield from float32_precisions(inner)


def has_learned(recipe, workdir):
    losses = falling(recipe, workdir)
    return np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5])


@pytest.fixture(scope="module", params=RECIPES)
def recipe(request):
    return request.param


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    """The folder of a whole run on two devices, and each step's loss and gradient norm."""
    workdir = tmp_path_factory.mktemp("run")
    return workdir, train(recipe, workdir)


@pytest.fixture
def workdir(recipe, run, tmp_path):
    """For another run, with the frozen networks that the first one trained."""
    for name in unresolved_task(jaxtrain.load_config(recipe)).frozen:
        (tmp_path / name).symlink_to(run[0] / name)
    return tmp_path


def test_the_loss_falls(recipe, run):
    assert has_learned(recipe, run[0])
    assert list(run[0].glob("pictures/*/*.jpg"))
    assert "Finished" in (run[0] / "report.html").read_text()


def test_a_resume_is_exact(recipe, run, workdir):
    train(recipe, workdir, *UNWATCHED, "--config.stop_at=3")
    assert main([f"--workdir={workdir}", "--config.stop_at=0"]) == 0
    last = f"checkpoints/{len(run[1])}"
    np.testing.assert_equal(read_checkpoint(workdir / last).arrays, read_checkpoint(run[0] / last).arrays)
    assert learned(read_rows(workdir))[:-1] == learned(read_rows(run[0]))[:-1]


def test_another_rate_decay_seed_and_length_compile_no_step(recipe, run, workdir, caplog):
    config = jaxtrain.load_config(recipe)
    optimizer = config.optimizer
    changes = {"optimizer.lr": 1.3 * optimizer.lr, "optimizer.weight_decay": 1.1 * optimizer.weight_decay}
    changes |= {"seed": config.seed + 5, "steps": config.steps + 7, "stop_at": 2}
    frozen = [f"--config.{folder.name}.weights={folder}" for folder in workdir.iterdir()]
    with caplog.at_level("DEBUG", "jax._src.compiler"):
        train(recipe, workdir, *UNWATCHED, *frozen, *(f"--config.{key}={value}" for key, value in changes.items()))
    lookups = [line.lower() for line in caplog.messages if "'jit_train_step'" in line]
    assert lookups
    assert all("cache hit" in line for line in lookups), lookups


def test_one_device_agrees_with_two(recipe, run, workdir, monkeypatch):
    monkeypatch.setattr(
        data_parallel, "all_devices", lambda: jax.sharding.Mesh(jax.devices()[:1], (data_parallel.AXIS,))
    )
    np.testing.assert_allclose(train(recipe, workdir, *UNWATCHED, "--config.stop_at=4"), run[1][:4], rtol=1e-3)


def test_fp16_recovers_from_an_overflow_and_learns(recipe, run, workdir):
    frozen = [f"--config.{folder.name}.weights={folder}" for folder in workdir.iterdir()]
    flags = ["--config.precision=fp16", "--config.loss_scale.initial=1e12", "--config.loss_scale.backoff=0.001"]
    train(recipe, workdir, *UNWATCHED, *frozen, *flags)
    first, *_, last = read_rows(workdir)
    assert (first["train/skipped"], first["train/grad_norm"]) == (1, None)
    assert falling(recipe, workdir)[0] == pytest.approx(falling(recipe, run[0])[0], rel=0.01)
    assert last["train/skipped"] <= 6
    assert has_learned(recipe, workdir)


def test_an_export_predicts_like_its_run(recipe, run, tmp_path):
    export = tmp_path / "model.safetensors"
    assert main(["--mode=export", f"--workdir={run[0]}", f"--output={export}", "--config.export.size=20,28"]) == 0
    programs = [jax.export.deserialize(bytearray(path.read_bytes())) for path in tmp_path.glob("*.stablehlo")]
    assert bool(programs) != (recipe in NOT_DEPLOYED)
    for program in programs:
        arguments, _ = jax.tree.unflatten(program.in_tree, [np.ones(x.shape, x.dtype) for x in program.in_avals])
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(program.call(*arguments)))
    sources = {
        "a": [f"--workdir={run[0]}"],
        "b": [f"--config={recipe}", "--config.precision=fp32", f"--weights={export}"],
    }
    written = []
    for name, flags in sources.items():
        assert main(["--mode=predict", f"--output={tmp_path / name}", *flags]) == 0
        files = (path for path in (tmp_path / name).rglob("*.*") if path.suffix != ".zip" and path.name != LEDGER)
        written.append({path.relative_to(tmp_path / name): path.read_bytes() for path in files})
    assert written[0] == written[1] != {}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_step_lowers_for_accelerators_and_its_float32_products_stay_float32(recipe, precision):
    step = traced_step(jaxtrain.load_config(recipe, {"precision": precision}))
    for platform in ("cuda", "tpu"):
        lines = products(step.lower(lowering_platforms=(platform,)).as_text())
        assert any(f"x{precision.replace('fp', 'f')}>" in line for line in lines)
    assert set(float32_precisions(step.jaxpr.jaxpr)) <= {(jax.lax.Precision.HIGHEST,) * 2}


def test_evaluating_on_two_devices_gives_the_scores_of_one(recipe, run, monkeypatch):
    alone = jaxtrain.evaluate(run[0]).scores
    monkeypatch.setattr(spread, "evaluation_devices", jax.local_devices)
    assert jaxtrain.evaluate(run[0]).scores == pytest.approx(alone, rel=1e-5, nan_ok=True)


def test_worker_processes_load_the_same_batches(recipe):
    assert_workers_agree(jaxtrain.load_config(recipe))


@pytest.mark.parametrize(
    "recipe", [pytest.param(x, marks=[pytest.mark.slow] * (x != "vos")) for x in shipped_configs()]
)
def test_every_preset_builds(recipe):
    for preset in ("", *declared(recipe)["PRESETS"]):
        assert unresolved_task(jaxtrain.load_config(f"{recipe}:{preset}")).objectives
