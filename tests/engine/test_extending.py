"""A researcher's own optimiser, loss term, data and task, and the run folders of a sweep."""

import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain import UsageError
from jaxtrain.cli import main
from jaxtrain.data.loader import Loader
from jaxtrain.engine.step.weighting import make_weightings
from tests import toy
from tests.support import assert_same_bits, read_rows

CONSTANT = {"schedule__name": "constant", "schedule__warmup_ratio": 0.0}
PARAMS = {"kernel": jnp.arange(1.0, 7).reshape(2, 3) ** 2}


def three_updates(optimizer):
    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(3):
        updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
        params = optax.apply_updates(params, updates)
    return params["kernel"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "lion"}, optax.lion(0.1, weight_decay=0.01)),
        ({"name": "lamb", "betas": [0.5, 0.6], "epsilon": 0.1}, optax.lamb(0.1, 0.5, 0.6, 0.1, weight_decay=0.01)),
        ({"name": "contrib.muon"}, optax.contrib.muon(0.1, weight_decay=0.01)),
        ({"name": "optax:yogi"}, optax.chain(optax.scale_by_yogi(), optax.add_decayed_weights(0.01), optax.sgd(0.1))),
    ],
)
def test_an_optax_optimiser_equals_optaxs_own_behind_the_clipping(settings, expected):
    config = toy.config(**CONSTANT, optimizer__clip=0.5, **{f"optimizer__{key}": x for key, x in settings.items()})
    ours = jaxtrain.make_objective(config, toy.loss).optimizer
    np.testing.assert_allclose(
        three_updates(ours), three_updates(optax.chain(optax.clip_by_global_norm(0.5), expected)), 1e-5
    )


@pytest.mark.parametrize(
    ("name", "message"), [("loin", "Did you mean: lion"), ("lbfgs", "needs only gradients"), ("rprop", "a schedule")]
)
def test_an_optimiser_that_cannot_work_is_refused(name, message):
    with pytest.raises(UsageError, match=message):
        jaxtrain.make_task(toy.config(optimizer__name=name))


def test_an_optax_optimiser_follows_the_plateau_and_resumes_exactly(tmp_path):
    plateau = {"plateau__metric": "train/loss", "plateau__patience": 0, "plateau__every": 4, "plateau__threshold": 1.0}
    settings = {"optimizer__name": "contrib.muon", **CONSTANT, **plateau}
    whole = jaxtrain.train(toy.config(**settings), tmp_path / "whole")
    jaxtrain.train(toy.config(**settings, stop_at=9), tmp_path / "parts")
    assert_same_bits(jaxtrain.train(toy.config(**settings), tmp_path / "parts"), whole)
    assert [row["train/lr"] for row in read_rows(tmp_path / "whole")] == pytest.approx([0.1, 0.1, 0.01, 1e-3, 1e-4])


def with_plain_sgd(config):
    task = toy.make_task(config)
    return replace(task, objectives={"fit": replace(task.objectives["fit"], optimizer=optax.sgd(0.003))})


def test_a_replaced_chain_logs_no_rate_and_refuses_the_plateau(tmp_path):
    jaxtrain.train(toy.config(), tmp_path / "a", task=with_plain_sgd)
    assert "train/lr" not in read_rows(tmp_path / "a")[-1]
    with pytest.raises(UsageError, match=r"plateau.metric cannot act"):
        jaxtrain.train(toy.config(plateau__metric="train/loss"), tmp_path / "b", task=with_plain_sgd)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        frozen = nn.BatchNorm(use_running_average=False, name="frozen_norm")(x)
        frozen = nn.Dropout(0.5, name="frozen_dropout")(frozen, deterministic=False)
        return frozen, nn.BatchNorm(name="norm")(x, use_running_average=False)


def test_frozen_flax_modules_drop_nothing_and_keep_their_statistics():
    x = jnp.arange(8.0)[:, None]
    variables = Normed().init(jax.random.key(0), x)

    def loss(variables, batch, context):
        return Normed().apply(variables, x, rngs={"dropout": jax.random.key(1)}, mutable=["batch_stats"])

    (frozen, _), mutable = jaxtrain.make_objective(toy.config(optimizer__frozen=["frozen*"]), loss).loss(
        variables, {}, None
    )
    np.testing.assert_allclose(frozen, x, rtol=1e-4)
    assert {name: float(stats["mean"][0]) for name, stats in mutable["batch_stats"].items()} == pytest.approx(
        {"frozen_norm": 0, "norm": 0.035}
    )


def with_term(config, output="y", terms=None):
    def loss(variables, batch, context):
        result = toy.loss(variables, batch, context)
        return result._replace(metrics={"loss_fit": result.value}, outputs={"y": toy.forward(variables, batch["x"])})

    task = replace(toy.make_task(config), objectives={"fit": jaxtrain.make_objective(config, loss, terms=terms)})
    return jaxtrain.add_loss_term(task, "small", lambda outputs, batch: (outputs[output] ** 2).mean(), weight=3)


def test_an_added_term_is_trained_on_and_logged(tmp_path):
    state = jaxtrain.train(toy.config(steps=200, batch_size=64, accumulate=2), tmp_path, task=with_term)
    last = read_rows(tmp_path)[-1]
    assert last["train/loss"] == pytest.approx(last["train/loss_main"] + 3 * last["train/loss_small"])
    np.testing.assert_allclose(toy.forward(state.variables, np.eye(3)), toy.WEIGHTS / 4, atol=0.03)  # The minimum.


def test_an_added_term_joins_the_declared_ones_and_a_missing_output_is_named(tmp_path):
    config = toy.config(weighting__name="uncertainty")
    task = with_term(config, terms=jaxtrain.Terms(["loss_fit"]))
    assert make_weightings(config, task.objectives)["fit"].groups == [["loss_fit"], ["loss_small"]]
    with pytest.raises(UsageError, match=r"no output 'logits'. It has: y"):
        jaxtrain.train(toy.config(), tmp_path, task=lambda config: with_term(config, "logits"))


@pytest.mark.parametrize("kind", ["list", "grain", "hugging face"])
def test_a_sequence_is_a_source(kind):
    items = rows = [{"x": [number, number + 0.5], "y": number} for number in range(6)]
    if kind == "grain":
        items = grain.MapDataset.source(rows)
    if kind == "hugging face":
        items = pytest.importorskip("datasets").Dataset.from_list(rows)
    [batch] = islice(Loader(lambda: items, seed=0, batch_size=6, threads=2).batches(), 1)
    assert sorted(batch.entries) == list(range(6))
    np.testing.assert_equal(batch.arrays, {"x": [rows[x]["x"] for x in batch.entries], "y": batch.entries})


@pytest.mark.parametrize(
    ("items", "message"), [([{"name": "a.jpg"}], "'name' of entry 0 is 'a.jpg'"), (iter([]), "random access")]
)
def test_text_and_streams_are_refused(items, message):
    with pytest.raises(UsageError, match=message):
        next(Loader(lambda: items, seed=0, batch_size=1).batches())


def test_a_task_from_python_trains_as_its_name_does_and_must_be_given_again(tmp_path, whole):
    config = toy.config(task="")
    jaxtrain.train(toy.config(task="", stop_at=7), tmp_path, task=toy.make_task)
    assert_same_bits(jaxtrain.train(config, tmp_path, task=toy.make_task(config)), whole[1])
    assert jaxtrain.evaluate(tmp_path, task=toy.make_task).scores == jaxtrain.evaluate(whole[0]).scores
    with pytest.raises(UsageError, match="Pass it again as `task=`"):
        jaxtrain.evaluate(tmp_path)
    with pytest.raises(UsageError, match="length in epochs"):
        jaxtrain.train(toy.config(epochs=2.0), tmp_path / "other", task=toy.make_task(config))


def test_a_hook_gets_every_row_with_its_pictures(tmp_path, whole):
    rows, pictures = [], []

    class Listen(jaxtrain.Hook):
        def after_report(self, run, values):
            rows.append(values)
            pictures.extend(run.pictures)

    jaxtrain.train(toy.config(eval_every=10), tmp_path, whole[0], hooks=[Listen()])
    assert rows == read_rows(tmp_path)
    assert (rows[0]["step"], pictures) == (0, ["train/blank"])


def test_a_sweep_gets_a_folder_for_each_setting_and_finds_each_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*settings, mode="train"):
        assert main([f"--mode={mode}", f"--config={toy.__file__}", *(f"--config.{text}" for text in settings)]) == 0
        return {path.name: read_rows(path)[-1]["step"] for path in Path("runs").iterdir()}

    jaxtrain.train(toy.config(seed=1, stop_at=4), "runs/toy")  # Here release 0.1 put every run of this config.
    assert command("seed=1") == {"toy": 20}
    assert command("optimizer.lr=3e-2", "seed=2", "stop_at=8")["toy_optimizer.lr=0.03_seed=2"] == 8
    assert command("seed=2", "optimizer.lr=0.03", "batch_size=8") == {"toy": 20, "toy_optimizer.lr=0.03_seed=2": 20}
    assert len(command("optimizer.frozen=out.*")) == 3
    assert len(command("optimizer.frozen=out.?*")) == len(command("optimizer.frozen=out.*", mode="eval")) == 4

    shutil.rmtree("runs/toy")
    assert main(["--mode=eval", f"--config={toy.__file__}"]) == 2
    assert "has the runs runs/toy_optimizer.frozen=" in capsys.readouterr().err
    for path in Path("runs").glob("*frozen*"):
        shutil.rmtree(path)
    assert len(command(mode="eval")) == 1
