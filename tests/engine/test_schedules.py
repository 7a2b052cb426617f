import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain import base_config
from jaxtrain.config.loading import with_overrides
from jaxtrain.config.settings import settings_from
from jaxtrain.engine.optim.ema import EmaSettings, make_decay, moving_average
from jaxtrain.engine.optim.schedules import ScheduleSettings, make_momentum_schedule, make_schedule
from tests.support import reference

CASES = reference("vos/schedules.json")
PYTORCH = reference("engine/schedules.json")
LINEAR_CYCLE = {"peak": 0.25, "shape": "linear", "start_divisor": 10.0, "end_divisor": 100.0}
SCHEDULES = {  # The peak learning rate, the number of steps and the settings.
    "onecycle": (0.1, 30, {"name": "onecycle"}),
    "onecycle_linear": (0.5, 25, {"name": "onecycle"} | {f"onecycle.{key}": x for key, x in LINEAR_CYCLE.items()}),
    "multistep": (0.1, 20, {"name": "multistep", "milestones": [5, 12, 12, 17], "gamma": 0.5}),
    "step": (0.1, 20, {"name": "step", "every": 5, "gamma": 0.5}),
    "cosine": (0.1, 20, {"name": "half_cosine", "min_lr": 0.001}),
    "warmup_linear": (0.1, 20, {"name": "linear", "warmup_ratio": 0.2}),
}


def section(title, **settings):
    """Returns the typed settings of the config's `schedule` or `ema` section, with some keys overridden."""
    config = with_overrides(base_config(), {f"{title}.{key}": value for key, value in settings.items()})
    return settings_from({"schedule": ScheduleSettings, "ema": EmaSettings}[title], config[title])


@pytest.mark.parametrize("name", [name for name in PYTORCH if not name.startswith("plateau")])
def test_rates_follow_pytorch(name):
    lr, steps, settings = SCHEDULES[name]
    updates = np.arange(len(PYTORCH[name]["lr"]))
    schedule = section("schedule", **{"warmup_ratio": 0.0} | settings)
    np.testing.assert_allclose(make_schedule(schedule, lr, steps)(updates), PYTORCH[name]["lr"], 1e-5, 1e-9)
    if "momentum" in PYTORCH[name]:
        np.testing.assert_allclose(make_momentum_schedule(schedule, steps)(updates), PYTORCH[name]["momentum"], 1e-5)


@pytest.mark.parametrize("name", ["multistep", "step", "cosine"])
def test_a_schedule_by_epochs_holds_its_rate_within_each(name):
    schedule = section("schedule", warmup_ratio=0.0, per_epoch=True, **SCHEDULES[name][2])
    rates = make_schedule(schedule, 0.1, 20 * 7, steps_per_epoch=7)(np.arange(20 * 7))
    np.testing.assert_allclose(rates, np.repeat(PYTORCH[name]["lr"][:20], 7), 1e-5)


@pytest.mark.parametrize(
    ("rule", "final", "decays"),
    [
        ("ramp", 0.9999, {1: 0.000499825, 2000: 0.632057, 10**5: 0.9999}),
        ("teacher", 0.99, {1: 0.5, 9: 0.9, 500: 0.99}),
        ("periodic", 0.995, {1: 1, 3: 0, 11: 1, 20_001: 1, 20_011: 0.995, 20_012: 1, 24_003: 0, 25_003: 1}),
    ],
)
def test_the_other_ema_rules(rule, final, decays):
    decay = make_decay(section("ema", rule=rule, decay=final), 1)
    np.testing.assert_allclose(decay(np.float32(list(decays))), list(decays.values()), rtol=1e-5)


def test_the_ema_copies_what_does_not_match():
    ema = moving_average(lambda update: 0.75, ["params.*"])
    average, _ = ema.update(
        {"params": {"w": jnp.float32(4)}, "stats": jnp.float32(4)}, ema.init({"params": {"w": 0.0}, "stats": 0.0})
    )
    assert average == {"params": {"w": 1}, "stats": 4}


@pytest.mark.parametrize("case", CASES["lr"], ids=lambda case: case["name"])
def test_rates(case):
    settings = {key: case[key] for key in ("min_lr", "power", "warmup_ratio", "restarts")}
    settings = section("schedule", **settings, name="cosine" if case["cosine"] else "poly")
    for key, scale in (("lr", 1), ("encoder_lr", case["encoder_ratio"])):
        rate = make_schedule(settings, case["base_lr"], case["total_steps"], scale)
        np.testing.assert_allclose(rate(np.array(case["steps"])), case[key], rtol=1e-5)


@pytest.mark.parametrize("case", CASES["ema"])
def test_ema_decay(case):
    decay = make_decay(section("ema", ratio=case["ema_ratio"]), case["total_steps"])
    np.testing.assert_allclose(decay(np.array(case["updates"])), case["decay"], rtol=1e-5)


@jax.enable_x64()  # The average passes close to zero, where float32 inputs alone exceed the tolerance.
def test_ema_follows_a_variable_and_leaves_a_constant_exact():
    case = CASES["ema"][1]
    ema = moving_average(make_decay(section("ema", ratio=case["ema_ratio"]), case["total_steps"]))
    constant = jnp.float64(0.3)
    state = ema.init({"moving": jnp.float64(1), "constant": constant})
    for update, expected in zip(case["updates"], case["average_of_cos"], strict=True):
        average, state = ema.update({"moving": np.cos(update), "constant": constant}, state)
        assert average["moving"] == pytest.approx(expected, rel=1e-5)
    assert average["constant"] == constant


def test_a_cosine_that_restarts_at_uneven_milestones():
    schedule = section("schedule", name="multicosine", milestones=[5, 15, 90], warmup_ratio=0.0, min_lr=0.01)
    shares = np.concatenate([(1 + np.cos(np.pi * np.arange(period) / period)) / 2 for period in (5, 10, 15)])
    np.testing.assert_allclose(make_schedule(schedule, 0.1, 30)(np.arange(30)), 0.01 + 0.09 * shares, 1e-5)
