"""Several objectives in one step."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain import Loss, Objective, Plan, init_state
from jaxtrain.engine.optim.optimizer import OptimizerSettings, make_optimizer
from jaxtrain.engine.step.precision import LossScaler
from tests import toy
from tests.engine.stepping import stepper
from tests.support import noise, read_rows, reference

BATCH = np.zeros(2, np.float32)


def climbing(name, **settings):
    """Each update adds one to its parameter. It reports what it sees of `a`, and a random number."""

    def loss(variables, batch, context):
        drawn = jax.random.uniform(context.drawing_for(name).shared_key)
        return Loss(-variables["params"][name], {"a": variables["params"]["a"], "drawn": drawn, "squared": drawn**2})

    return Objective(loss, optax.sgd(1.0), trains=name.__eq__, **settings)


def started(plan):
    return stepper(plan), init_state(plan, {"params": {"a": jnp.float32(0), "b": jnp.float32(0)}})


def test_repeated_and_periodic_objectives():
    step, state = started(Plan({"a": climbing("a", repeats=3), "b": climbing("b", every=2)}))
    seen = []
    for _ in range(5):
        state, metrics = step(state, BATCH)
        seen.append((metrics["a"].total, metrics["a"].count))
        assert metrics["a/skipped"] == metrics["skipped"] == 0
    assert seen == [(3, 1), (0, 0), (9, 1), (0, 0), (15, 1)]
    assert state.variables["params"] == {"a": 15, "b": 3}
    assert metrics["a/a"].compute() == np.mean([12, 13, 14])
    assert metrics["a/squared"].compute() > metrics["a/drawn"].compute() ** 2 + 1e-4  # Each repeat draws anew.


def test_a_schedule_spans_the_updates_of_its_own_objective():
    config = toy.config(steps=10, schedule__name="linear", schedule__warmup_ratio=0.0)
    for settings, updates in (({"repeats": 3}, 30), ({"every": 5}, 2)):
        rate = jaxtrain.make_objective(config, toy.loss, **settings).learning_rate
        assert rate(updates // 2) == pytest.approx(config.optimizer.lr / 2)


def test_an_overflow_skips_only_its_own_objective_and_lowers_only_its_scale():
    def in_half_precision(variables, batch, context):
        return Loss((variables["params"]["a"].astype(jnp.float16) * -100).astype(jnp.float32))

    objectives = {"a": replace(climbing("a"), loss=in_half_precision), "b": climbing("b")}
    step, state = started(
        Plan(objectives, scaler=LossScaler.from_config(toy.config(precision="fp16", loss_scale__initial=1024.0)))
    )
    state, metrics = step(state, BATCH)
    assert (state.variables["params"], metrics["a/skipped"], metrics["skipped"]) == ({"a": 0, "b": 1}, 1, 0)
    assert [objective.loss_scale.value for objective in state.objectives.values()] == [512, 1024]
    assert step(state, BATCH)[0].variables["params"] == {"a": 100, "b": 2}


def with_a_repeated_objective(task, config):
    def loss(variables, batch, context):
        spoilt = jnp.where((context.step == 11) | (context.step == 12), jnp.nan, 0)
        return Loss(toy.loss(variables, batch, context).value + spoilt)

    first = jaxtrain.make_objective(config, loss, trains=["hidden.*"], repeats=2)
    return replace(task, objectives={"first": first, **task.objectives})


def test_any_objective_that_stays_not_finite_rolls_the_run_back(tmp_path, caplog):
    config = toy.config(
        extend=[f"{__file__}:with_a_repeated_objective"], divergence__patience=4, divergence__rollbacks=1
    )
    with pytest.raises(jaxtrain.errors.Diverged, match="Steps 12 to 13 were all skipped, after 1 rollbacks"):
        jaxtrain.train(config, tmp_path)
    assert "Steps 12 to 13 were not finite. Rolling back to step 10," in caplog.text
    assert {"train/first/loss", "train/first/smoothed_loss", "train/first/lr"} <= set(read_rows(tmp_path)[0])


@pytest.mark.parametrize("name", reference("engine/optimizers.json"))
def test_the_rarer_optimisers_follow_their_packages(name):
    settings = {"name": name, "lr": 0.01, "betas": [0.5, 0.9], "epsilon": 1e-16, "clip": 0.0}
    settings |= {"weight_decay": 0.0 if name == "rectified_adabelief" else 0.1, "decay_vectors": True}
    constant = {"schedule.name": "constant", "schedule.warmup_ratio": 0.0}
    config = toy.config(**constant, **{f"optimizer.{key}": value for key, value in settings.items()})
    optimizer = make_optimizer(OptimizerSettings.from_config(config))
    params = {"x": jnp.float32(noise("start", 4))}
    state = optimizer.init(params)
    update = jax.jit(optimizer.update)
    for gradient, expected in zip(noise("gradients", (12, 4)), reference("engine/optimizers.json")[name], strict=True):
        changes, state = update({"x": gradient}, state, params)
        params = optax.apply_updates(params, changes)
        np.testing.assert_allclose(params["x"], expected, atol=1e-6)
