from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtrain.engine.step.precision import LossScaler
from jaxtrain.engine.step.state import Plan, init_state
from jaxtrain.engine.task import Loss, Objective, Sam
from jaxtrain.nn.norms import BatchNorm
from jaxtrain.trees import named_leaves
from tests import toy
from tests.engine.stepping import stepper, toy_batch, toy_start
from tests.support import reference

SCALER = reference("engine/grad_scaler.json")
COUNTERS = {"step", "objectives.fit.skipped_in_a_row"}


def changed(before, after):
    before = named_leaves(before)
    return {name for name, leaf in named_leaves(after).items() if not np.array_equal(leaf, before[name])}


@pytest.mark.parametrize("name", ["interval3", "capped", "other_factors", "float32_ceiling", "no_floor"])
def test_loss_scale_follows_gradscaler(name):
    case, settings = SCALER[name], SCALER[name]["config"]
    keys = ("init_scale", "growth_factor", "backoff_factor", "growth_interval")
    scaler = LossScaler(*(settings[key] for key in keys), ceiling=settings["max_scale"] or 0)
    objective = Objective(lambda variables, batch, _: Loss(variables["params"]["p"] * batch[0]), optax.sgd(1.0))
    plan = Plan({"one": objective}, scaler=scaler)
    step, state = stepper(plan), init_state(plan, {"params": {"p": jnp.float32(0)}})
    for index, overflow in enumerate(case["overflow"]):
        state, metrics = step(state, np.float32([[np.inf, np.nan][index % 2] if overflow else 1]))
        actual = metrics["loss_scale"], *state.objectives["one"].loss_scale[:2], state.variables["params"]["p"]
        expected = [case[key][index] for key in ("scale_used", "scale_after", "good_steps_after", "param_after")]
        assert [float(value) for value in actual] == expected, index


def test_one_fp16_update_as_in_fairseq():
    def loss(variables, batch, context):
        half = jax.tree.map(lambda x: x.astype(jnp.float16), variables["params"])
        return Loss(jnp.abs((half["w"] * batch + half["b"]).astype(jnp.float32) - 12).mean())

    plan = Plan({"line": Objective(loss, optax.adam(0.1))}, scaler=LossScaler(1, 2, 0.5, interval=1))
    state = init_state(plan, {"params": {"w": jnp.float32(3), "b": jnp.float32(5)}})
    state, metrics = stepper(plan)(state, np.float16([2]))
    actual = {
        "loss": metrics["loss"].compute(),
        "grad_norm": metrics["grad_norm"].compute(),
        "weight": state.variables["params"]["w"],
        "bias": state.variables["params"]["b"],
        "scale_after": state.objectives["line"].loss_scale.value,
    }
    assert jax.tree.map(float, actual) == pytest.approx({key: SCALER["one_step_amp"][key] for key in actual}, abs=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_overflow_halves_the_scale_and_changes_nothing_else(accumulate):
    step, state = toy_start(precision="fp16", accumulate=accumulate)
    state, _ = step(step(state, toy_batch())[0], toy_batch(1))
    batch = toy_batch(2)
    batch["y"][-1] = 1e35  # Only the scaled gradient overflows.
    after, metrics = step(state, batch)
    assert changed(state, after) == COUNTERS | {f"objectives.fit.loss_scale.{x}" for x in ("value", "good_steps")}
    assert (after.objectives["fit"].loss_scale.value, metrics["skipped"]) == (32768, 1)
    assert "variables.params.out.kernel" in changed(after, step(after, toy_batch(3))[0])


def test_without_fp16_a_bad_step_is_skipped_and_the_scale_stays_one():
    step, state = toy_start(precision="bf16")
    after, metrics = step(state, toy_batch() | {"y": np.full(8, np.nan, np.float32)})
    assert changed(state, after) == COUNTERS
    assert metrics["loss_scale"] == 1


def test_frozen_parameters_have_no_optimiser_state_and_never_move():
    step, state = toy_start(optimizer__frozen=["hidden.*"])
    after = step(step(state, toy_batch())[0], toy_batch(1))[0]
    assert not [name for name in changed(state, after) if "hidden" in name]
    assert not [name for name in named_leaves(after.objectives) if "hidden" in name]
    assert "variables.params.out.kernel" in changed(state, after)


def test_paused_parameters_take_no_momentum_step_and_no_decay():
    step, state = toy_start(ema__ratio=0.0)
    state, _ = step(step(state, toy_batch())[0], toy_batch(1))
    moved = changed(state, step(state, toy_batch(2), phase="late")[0])
    assert "variables.params.hidden.kernel" in moved
    assert not [name for name in moved if "out.kernel" in name]


def test_micro_batches_hand_on_their_mutable_state():
    step, state = toy_start(accumulate=2)
    batch = toy_batch()
    expected = 0.9 * 0.1 * batch["x"][:4].mean(0) + 0.1 * batch["x"][4:].mean(0)
    np.testing.assert_allclose(step(state, batch)[0].variables["stats"]["mean"], expected, atol=1e-6)


def test_objectives_run_in_order_and_skip_on_their_own():
    def towards(parameter, target):
        def loss(variables, batch, context):
            return Loss((variables["params"][parameter] - target(variables["params"], batch)) ** 2 / 2)

        return Objective(loss, optax.sgd(1.0), trains=lambda name: name == parameter)

    plan = Plan(
        {"a": towards("a", lambda params, batch: batch[0]), "b": towards("b", lambda params, _: params["a"] + 1)}
    )
    state, _ = stepper(plan)(init_state(plan, {"params": {"a": jnp.float32(0), "b": jnp.float32(0)}}), np.float32([5]))
    assert state.variables["params"] == {"a": 5, "b": 6}
    _, metrics = stepper(plan)(state, np.float32([np.nan]))
    assert (metrics["a/skipped"], metrics["skipped"]) == (1, 0)


def test_a_loss_reads_the_average():
    config = toy.config()
    plan = Plan.from_config(toy.make_task(config), config)

    def loss(variables, batch, context):
        return toy.loss(variables, batch, context)._replace(metrics={"seen": context.ema["stats"]["mean"][0]})

    plan = replace(plan, objectives={"fit": replace(plan.objectives["fit"], loss=loss)})
    state, _ = stepper(plan)(init_state(plan, toy.init(jax.random.key(0))), toy_batch())
    assert stepper(plan)(state, toy_batch())[1]["seen"].compute() == state.ema.average["stats"]["mean"][0] != 0


def overflowing_batch():
    """Its gradient is finite only at a scale below that of fp16's start."""
    return toy_batch() | {"y": np.full(8, 1e3, np.float32)}


def skips_until_the_scale_fits(settings):
    """Without replays, each overflow skips a step and halves the scale."""
    step, state = toy_start(**settings)
    for skips in range(30):
        after, _ = step(state, overflowing_batch())
        if after.objectives["fit"].updates:
            return skips
        state = after._replace(step=state.step)  # The same step again, with the same noise.
    raise AssertionError("No scale fits.")


@pytest.mark.parametrize(("replays", "per_step", "skipped", "used"), [(-1, 30, 0, None), (2, 30, 1, 2), (-1, 3, 1, 3)])
def test_a_replay_repeats_the_whole_window_within_its_limits(replays, per_step, skipped, used):
    settings = {"precision": "fp16", "accumulate": 2, "loss_scale__initial": 2.0**126}
    step, state = toy_start(**settings, loss_scale__replays=replays, loss_scale__replays_per_step=per_step)
    after, metrics = step(state, overflowing_batch())
    used = used or skips_until_the_scale_fits(settings)
    assert (metrics["skipped"], metrics["replays"], metrics["loss_scale"]) == (skipped, used, 2.0 ** (126 - used))
    if replays == 2:
        assert step(after, overflowing_batch())[1]["replays"] == 2
    if not skipped:
        plain_step, plain = toy_start(precision="fp32", accumulate=2)
        for name, expected in named_leaves(plain_step(plain, overflowing_batch())[0].variables).items():
            np.testing.assert_allclose(named_leaves(after.variables)[name], expected, rtol=1e-5)
        assert step(state, toy_batch() | {"y": np.full(8, np.nan, np.float32)})[1]["replays"] == 0


@pytest.mark.parametrize("running", [False, True])
def test_sam_keeps_the_first_pass_statistics_and_can_use_the_running_ones_in_the_second(running):
    def loss(variables, batch, context):
        y, mutable = BatchNorm(frozen=False).apply(variables, batch, mutable=["batch_stats"])
        return Loss(y.mean(), mutable=mutable)

    batch = np.float32([1, 3]).reshape(2, 1, 1, 1)
    plan = Plan({"fit": Objective(loss, optax.sgd(1.0), sam=Sam(0.05, running_statistics=running))})
    state, _ = stepper(plan)(init_state(plan, BatchNorm(frozen=False).init(jax.random.key(0), batch)), batch)
    assert state.variables["batch_stats"]["mean"] == pytest.approx(0.2)
    assert state.variables["params"]["scale"] == pytest.approx(-1 if running else 1, abs=1e-4)


def test_lookahead_leaves_paused_parameters_alone():
    step, state = toy_start(ema__ratio=0.0, optimizer__lookahead=3)
    state, _ = step(step(state, toy_batch())[0], toy_batch(1))
    assert not [name for name in changed(state, step(state, toy_batch(2), phase="late")[0]) if "out.kernel" in name]
