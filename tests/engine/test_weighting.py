"""Adaptive weights, on a recipe of three least-squares terms."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.engine.step.weighting_rules import RULES, gradnorm_gradient
from tests import toy
from tests.engine.stepping import stepper
from tests.support import assert_same_bits, learned, read_rows, reference

VALUES, NAMES = reference("track/weighting.npz"), ["a", "b", "c"]
BATCH = {"A": VALUES["A"].swapaxes(0, 1), "y": VALUES["y"].T}
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


class Rows:
    def __len__(self):
        return 16

    def example(self, entry, rng):
        return {name: x[entry % 4] for name, x in BATCH.items()}


def loss(variables, batch, context):
    terms = ((batch["A"] @ variables["params"]["theta"] - batch["y"]) ** 2).mean(0)
    return jaxtrain.Loss(terms.sum(), dict(zip(NAMES, terms, strict=True)))


def make_task(config):
    objective = jaxtrain.make_objective(config, loss, terms=jaxtrain.Terms(NAMES, "theta"))
    return jaxtrain.Task(lambda key: {"params": {"theta": VALUES["theta"]}}, {"fit": objective}, Rows)


def config(name, **overrides):
    return toy.config(**{"task": f"{__file__}:make_task", "weighting__name": name, "ema__ratio": 0.0} | overrides)


def start(name, balance=None, **overrides):
    settings = config(name, **{"steps_per_epoch": 2.0, "weighting__optimizer": "sgd"} | overrides)
    plan = jaxtrain.Plan.from_config(make_task(settings), settings)
    state = jaxtrain.init_state(plan, make_task(settings).init(None))
    objective_state = state.objectives["fit"]
    objective_state = objective_state._replace(balance=objective_state.balance._replace(**balance or {}))
    return stepper(plan), state._replace(objectives={"fit": objective_state})


def values(state):
    return state.objectives["fit"].balance.values


@pytest.mark.parametrize("kind", ["basic", "improved"])
def test_uncertainty_has_the_originals_total_and_gradient(kind):
    settings = {"weighting__positive": kind == "improved", "weighting__lr": 1.0}
    step, state = start("uncertainty", {"values": VALUES["log_sigma"]}, **settings)
    state, metrics = step(state, BATCH)
    close([metrics[name].compute() for name in NAMES], VALUES["task_losses"])
    close(metrics["loss"].compute(), VALUES[f"uncer_{kind}"])
    close(VALUES["log_sigma"] - values(state), VALUES[f"uncer_{kind}_grad"])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradnorm_has_the_originals_total_and_gradient(accumulate):
    weights = VALUES["gradnorm_w"]
    close(VALUES["w"] / VALUES["w"].mean(), weights)
    balance = {"values": weights, "reference": VALUES["initial_losses"], "epoch": np.int32(1)}
    step, state = start("gradnorm", balance, weighting__alpha=1.5, weighting__lr=0.01, accumulate=accumulate)
    state, metrics = step(state, BATCH)
    close(metrics["loss"].compute(), VALUES["gradnorm_total"])
    stepped = weights - 0.01 * VALUES["gradnorm_grad_w"]
    close(values(state), stepped / stepped.mean())

    norms, ratios = abs(VALUES["gradnorm_grad_w"]), VALUES["task_losses"] / VALUES["initial_losses"]
    close(gradnorm_gradient(weights, norms, ratios, 1.5), VALUES["gradnorm_grad_w"])
    close(
        abs(weights * norms - (weights * norms).mean() * (ratios / ratios.mean()) ** 1.5).sum(), VALUES["gradnorm_loss"]
    )


@pytest.mark.parametrize(("limit", "moves"), [(0.0, False), (1e6, True)])
def test_gradnorm_ignores_large_gradients_and_keeps_its_weights_positive(limit, moves):
    step, state = start("gradnorm", weighting__lr=100.0, weighting__limit=limit)
    weights = values(step(state, BATCH)[0])
    assert weights.min() > 0
    assert (weights.sum(), (weights != 1).any()) == (pytest.approx(3), moves)


def test_dwa_follows_the_last_two_epochs():
    step, state = start("dwa")
    losses, weights = [], []
    for _ in range(7):
        state, metrics = step(state, BATCH)
        losses.append([metrics[name].compute() for name in NAMES])
        weights.append([metrics[f"weight/{name}"].compute() for name in NAMES])
    means = np.reshape(losses[:6], (3, 2, 3)).mean(1)
    expected = np.vstack([np.ones((2, 3)), 3 * jax.nn.softmax(means[1:] / means[:-1] / 2)])
    close(weights, expected.repeat(2, 0)[:7])


def test_threshold_weights_reach_the_loss_within_their_bounds_and_epochs():
    rule = {"limit": [0.0, 1e9, 0.0], "high": [1.25], "low": [0.8], "begin": [0, 0, 1], "end": [9, 9, 2]}
    step, state = start("threshold", steps_per_epoch=3.0, **{f"weighting__threshold__{k}": x for k, x in rule.items()})
    # An epoch's first step has the weights of the step before.
    rising, falling = [1, 1.1, 1.21, 1.21, 1.25, 1.25, 1.25], [1, 0.9, 0.81, 0.81, 0.8, 0.8, 0.8]
    for weights in zip(rising, falling, np.multiply(rising, [0, 0, 0, 1, 1, 1, 0]), strict=True):
        state, metrics = step(state, BATCH)
        close([metrics[f"weight/{name}"].compute() for name in NAMES], weights)
        close(metrics["loss"].compute(), np.dot(weights, [metrics[name].compute() for name in NAMES]))


def test_a_skipped_step_leaves_the_weights_alone():
    step, state = start("uncertainty")
    after, _ = step(state, BATCH | {"y": BATCH["y"] * np.nan})
    assert_same_bits(after.objectives["fit"].balance, state.objectives["fit"].balance)


def test_a_group_shares_a_weight_and_other_terms_get_their_own():
    step, state = start("uniform", {"values": np.float32([2, 3])}, weighting__groups=["a+c"])
    metrics = step(state, BATCH)[1]
    close(metrics["loss"].compute(), VALUES["task_losses"] @ [2, 3, 2])
    assert {name for name in metrics if name.startswith("weight")} == {"weight/a+c", "weight/b"}


@pytest.mark.parametrize("name", RULES)
def test_each_strategy_learns_and_resumes_exactly(name, tmp_path):
    settings = {"weighting__lr": 0.02, "weighting__threshold__high": [1.2], "log_every": 1}
    whole = jaxtrain.train(config(name, **settings), tmp_path / "a")
    jaxtrain.train(config(name, stop_at=7, **settings), tmp_path / "b")
    assert_same_bits(jaxtrain.train(config(name, **settings), tmp_path / "b"), whole)
    rows = read_rows(tmp_path / "a")
    assert learned(read_rows(tmp_path / "b")) == learned(rows)
    assert rows[-1]["train/loss"] < 0.8 * rows[0]["train/loss"]
    assert (rows[-1]["train/weight/a"] == rows[0]["train/weight/a"]) == (name == "uniform")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weighting__groups": ["a+d"]}, "Unknown term in weighting.groups 'd'"),
        ({"weighting__groups": ["a+b", "b"]}, "names b twice"),
        ({"weighting__threshold__low": [1.0, 2.0]}, "one each for: a, b, c"),
        ({"weighting__shared": "beta"}, "Unknown weighting.shared 'beta'"),
        ({"task": "tests.toy:make_task"}, "needs weighting.groups"),
    ],
)
def test_mistakes_are_named(overrides, message, tmp_path):
    with pytest.raises(jaxtrain.UsageError, match=message):
        jaxtrain.train(config("gradnorm", **overrides), tmp_path)
