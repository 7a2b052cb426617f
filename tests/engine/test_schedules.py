import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict

from jaxtrain.engine.ema import moving_average, warmup_decay
from jaxtrain.engine.schedules import make_schedule
from tests.support import reference

CASES = reference("vos/schedules.json")


@pytest.mark.parametrize("case", CASES["lr"], ids=lambda case: case["name"])
def test_rates(case):
    settings = {key: case[key] for key in ("min_lr", "power", "warmup_ratio", "restarts")}
    settings = ConfigDict(settings | {"name": "cosine" if case["cosine"] else "poly"})
    for key, scale in (("lr", 1), ("encoder_lr", case["encoder_ratio"])):
        rate = make_schedule(settings, case["base_lr"], case["total_steps"], scale)
        np.testing.assert_allclose(rate(np.array(case["steps"])), case[key], rtol=1e-5)


@pytest.mark.parametrize("case", CASES["ema"])
def test_ema_decay(case):
    decay = warmup_decay(case["total_steps"] * case["ema_ratio"])
    np.testing.assert_allclose(decay(np.array(case["updates"])), case["decay"], rtol=1e-5)


@jax.enable_x64()  # The average passes close to zero, where float32 inputs alone exceed the tolerance.
def test_ema_follows_a_variable_and_leaves_a_constant_exact():
    case = CASES["ema"][1]
    ema = moving_average(warmup_decay(case["total_steps"] * case["ema_ratio"]))
    state, constant = ema.init({"moving": jnp.float64(1), "constant": jnp.float64(0.3)}), jnp.float64(0.3)
    for update, expected in zip(case["updates"], case["average_of_cos"], strict=True):
        average, state = ema.update({"moving": np.cos(update), "constant": constant}, state)
        assert average["moving"] == pytest.approx(expected, rel=1e-5)
    assert average["constant"] == constant
