"""Updates of a small network against PyTorch's, and the engine's features together against their formulas."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxtrain import Loss, Plan, init_state, make_objective
from jaxtrain.engine.parallel import data_parallel
from jaxtrain.engine.step.precision import LossScaler, compute_dtype
from tests import toy
from tests.engine.stepping import stepper
from tests.support import reference

TRAJECTORIES = reference("engine/trajectories.npz")
START = {name: TRAJECTORIES[f"init/{name}"] for name in ("w1", "b1", "w2", "b2")}
BASE = {"name": "sgd", "lr": 0.05, "nesterov": False, "clip": 0.0, "weight_decay": 0.0, "decay_vectors": True}
ADAMW = {"name": "adamw", "lr": 0.02, "weight_decay": 0.1, "clip": 1.5}
CASES = {  # The optimiser's settings, and others.
    "adamw_clip": (ADAMW, {}),
    "adam_l2": ({"name": "adam", "lr": 0.02, "betas": [0.5, 0.9], "weight_decay": 0.1}, {}),
    "nesterov_wd": ({"nesterov": True, "weight_decay": 0.01}, {}),
    "sgd_dampening": ({"dampening": 0.5}, {}),
    "sgd_onecycle": ({"lr": 0.1}, {"schedule.name": "onecycle"}),
    "sam": ({"sam": 0.05}, {}),
    "sam_accum_clip": ({"sam": 0.05, "clip": 1.0}, {"accumulate": 2}),
    "lookahead": ({"lookahead": 5}, {}),
    "lookahead_torch_optimizer": ({"lookahead": 5, "lookahead_late": True}, {}),
    "grad_penalty": ({"penalty": 0.1}, {}),
    "grad_penalty_accum": ({"penalty": 0.1}, {"accumulate": 2}),
    "accum_mean": ({}, {"accumulate": 4}),
    "accum_sum": ({"lr": 0.01, "summed": True, "clip": 3.0}, {"accumulate": 4}),
    "overflow_skip": (ADAMW, {"schedule.name": "linear", "schedule.warmup_ratio": 0.2}),
}


def error(params, batch, dtype=jnp.float32):
    p, x = jax.tree.map(lambda x: x.astype(dtype), (params, batch["x"]))
    return jnp.mean(((jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]).astype(jnp.float32) - batch["y"]) ** 2)


def make_plan(optimizer, others):
    chosen = {"schedule.name": "constant", "schedule.warmup_ratio": 0.0, "precision": "fp32", "ema.ratio": 0.0} | others
    config = toy.config(**chosen, **{f"optimizer.{key}": value for key, value in (BASE | optimizer).items()})
    dtype = compute_dtype(config.precision)
    objective = make_objective(config, lambda variables, batch, _: Loss(error(variables["params"], batch, dtype)))
    return replace(Plan.from_config(toy.make_task(config), config), objectives={"fit": objective})


def window(update, micro_batches):
    chosen = (update * micro_batches + np.arange(micro_batches)) % 8
    return {key: np.concatenate(TRAJECTORIES[key][chosen]) for key in "xy"}


def test_every_reference_case_is_listed():
    assert {key.split("/")[0] for key in TRAJECTORIES if key.endswith("/loss")} == set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_trajectories_follow_pytorch(case):
    plan, overflows = make_plan(*CASES[case]), (3, 4, 12) if case == "overflow_skip" else ()
    plan = replace(plan, scaler=LossScaler(1024, 2, 0.5, 4)) if overflows else plan
    step, state = stepper(plan), init_state(plan, {"params": START})
    for update in range(20):
        batch = window(update, plan.accumulate)
        state, metrics = step(state, batch | ({"y": batch["y"] * np.inf} if update in overflows else {}))
        actual = state.variables["params"] | {"lr": metrics["lr"]}
        if update not in overflows:
            actual |= {key: metrics[key].compute() for key in ("loss", "grad_norm")}
        if overflows:
            actual["scale_after"] = state.objectives["fit"].loss_scale.value
        for key, value in actual.items():
            np.testing.assert_allclose(value, TRAJECTORIES[f"{case}/{key}"][update], atol=1e-5, err_msg=key)


def by_the_formulas(optimizer, accumulate, updates):
    """Momentum SGD in float32 on one device, with nothing of the engine."""

    @jax.jit
    def clipped_gradient(params, batch):
        def penalised(params, part):
            return error(params, part) + optimizer["penalty"] * optax.tree.norm(jax.grad(error)(params, part))

        parts = jax.tree.map(lambda x: x.reshape(accumulate, 4, -1), batch)
        total = jnp.sum if optimizer["summed"] else jnp.mean
        gradient = jax.grad(lambda params: total(jax.vmap(penalised, (None, 0))(params, parts)))(params)
        return optax.tree.scale(jnp.minimum(1, optimizer["clip"] / optax.tree.norm(gradient)), gradient)

    fast, slow, momentum = START, START, dict.fromkeys(START, 0)
    for update in range(updates):
        first = clipped_gradient(fast, batch := window(update, accumulate))
        gradient = clipped_gradient(optax.tree.add_scale(fast, optimizer["sam"] / optax.tree.norm(first), first), batch)
        momentum = {name: 0.9 * momentum[name] + np.asarray(gradient[name]) for name in START}
        fast = {name: fast[name] - 0.05 * momentum[name] for name in START}
        if optimizer["lookahead"] and (update + 1) % optimizer["lookahead"] == 0:
            fast = slow = {name: (slow[name] + fast[name]) / 2 for name in START}
    return fast


@settings(max_examples=10)
@example("fp16", 2, 2, "shard_map", {"sam": 0.2, "lookahead": 2, "penalty": 0.3, "summed": True, "clip": 1.0})
@example("fp32", 2, 2, "pmap", {"sam": 0.2, "lookahead": 2, "penalty": 0.3, "summed": False, "clip": 99.0})
@given(
    st.sampled_from(["fp32", "bf16", "fp16"]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2]),
    st.sampled_from(["shard_map", "pmap"]),
    st.fixed_dictionaries(
        {
            "sam": st.sampled_from([0.2, 0.0]),
            "lookahead": st.sampled_from([2, 0]),
            "penalty": st.sampled_from([0.3, 0.0]),
            "summed": st.booleans(),
            "clip": st.sampled_from([1.0, 99.0]),
        }
    ),
)
def test_the_features_compose(precision, accumulate, count, parallel, optimizer):
    """fp16 starts from a scale that overflows, and replays its way down."""
    replay = {"loss_scale.initial": 2.0**20, "loss_scale.replays": -1, "loss_scale.replays_per_step": 20}
    plan = make_plan(
        optimizer, {"precision": precision, "accumulate": accumulate} | (replay if precision == "fp16" else {})
    )
    mesh = jax.sharding.Mesh(jax.devices()[:count], (data_parallel.AXIS,))
    steps = data_parallel.ParallelSteps(plan, mesh, parallel, lambda step: None)
    state = data_parallel.replicate(jax.device_get(init_state(plan, {"params": START})), mesh)
    for update in range(5):
        # Dealt out so that each micro-batch holds the same examples on any number of devices.
        dealt = {
            key: x.reshape(accumulate, mesh.size, -1).swapaxes(0, 1).reshape(x.shape)
            for key, x in window(update, accumulate).items()
        }
        state, metrics = steps(update)(state, dealt)
    assert metrics["skipped"] == 0
    assert (metrics.get("replays", 0) > 0) == (precision == "fp16")
    tolerance = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 1e-2}[precision]
    for name, expected in by_the_formulas(optimizer, accumulate, 5).items():
        np.testing.assert_allclose(state.variables["params"][name], expected, atol=tolerance)


def capped(norm):
    return jnp.minimum(norm, 0.25)


def first_change(optimizer, batch=None):
    plan = make_plan({"lr": 1.0} | optimizer, {})
    state, metrics = stepper(plan)(init_state(plan, {"params": START}), batch or window(0, 1))
    assert metrics["skipped"] == 0
    return optax.tree.sub(START, state.variables["params"])


def test_remapping_the_multiplier_and_clipping_a_subset():
    plain, remapped = first_change({}), first_change({"remap": f"{__file__}:capped"})
    np.testing.assert_allclose(remapped["w1"], plain["w1"] * 0.25 / optax.tree.norm(plain), atol=1e-6)
    np.testing.assert_allclose(first_change({"loss_multiplier": 3.0})["w1"], 3 * plain["w1"], atol=1e-6)
    partly = first_change({"clip": 0.01, "clip_only": ["w?"]})
    assert optax.tree.norm([partly["w1"], partly["w2"]]) == pytest.approx(0.01, rel=1e-3)
    np.testing.assert_allclose(partly["b2"], plain["b2"], atol=1e-6)


def test_a_gradient_of_zero_stays_zero_under_sam_the_penalty_and_remapping():
    plan = make_plan({"sam": 0.05, "penalty": 0.1, "remap": f"{__file__}:capped"}, {})
    zeros = optax.tree.zeros_like((START, window(0, 1)))
    state, metrics = stepper(plan)(init_state(plan, {"params": zeros[0]}), zeros[1])
    assert (metrics["skipped"], optax.tree.norm(state.variables["params"])) == (0, 0)


def test_adabelief_follows_its_paper():
    plan = make_plan({"name": "adabelief", "lr": 0.02, "weight_decay": 0.1}, {})
    step, state = stepper(plan), init_state(plan, {"params": START})
    params, mean, spread = dict(START), dict.fromkeys(START, 0), dict.fromkeys(START, 0)
    for t in range(1, 6):
        state, _ = step(state, window(t, 1))
        for name, g in jax.device_get(jax.grad(error)(params, window(t, 1))).items():
            mean[name] = 0.9 * mean[name] + 0.1 * g
            spread[name] = 0.999 * spread[name] + 0.001 * (g - mean[name]) ** 2 + 1e-8
            change = mean[name] / (1 - 0.9**t) / (np.sqrt(spread[name] / (1 - 0.999**t)) + 1e-8)
            params[name] = params[name] * (1 - 0.02 * 0.1) - 0.02 * change
    np.testing.assert_allclose(state.variables["params"]["w1"], params["w1"], atol=1e-5)
