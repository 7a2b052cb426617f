"""A recurrent task: each row adds up its entry's values over the steps that the entry stays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.data.loader import Loader
from tests import toy
from tests.engine.stepping import stepper
from tests.support import assert_same_bits


class Sequences:
    batching = jaxtrain.Batching(steps=3)

    def __len__(self):
        return 16

    def example(self, entry, rng):
        return {"x": rng.random(3, np.float32), "time": np.arange(3)}


def loss(variables, batch, context):
    total = batch["x"] + jnp.where(batch["time"] > 0, context.carry, 0)
    error = ((variables["params"]["w"] - total) ** 2).mean()
    return jaxtrain.Loss(error, {"error": error}, carry=total)


def make_task(config):
    objectives = {"fit": jaxtrain.make_objective(config, loss, terms=jaxtrain.Terms(["error"]))}
    carry = jax.ShapeDtypeStruct((), jnp.float32)
    return jaxtrain.Task(lambda key: {"params": {"w": jnp.zeros(())}}, objectives, Sequences, carry=carry)


def config(**overrides):
    return toy.config(task=f"{__file__}:make_task", **overrides)


def batches(first, count, *part):
    stream = Loader(Sequences, 0, 8).batches(first, *part)
    return [next(stream) for _ in range(count)]


def test_an_entry_stays_in_its_row_from_any_position():
    whole = batches(0, 7)
    assert [batch.arrays["time"][0] for batch in whole] == [0, 1, 2, 0, 1, 2, 0]
    assert whole[0].entries == whole[2].entries != whole[3].entries
    assert Loader(Sequences, 0, 8).steps_per_epoch == 6
    np.testing.assert_equal([x.arrays["x"] for x in batches(4, 3, 1, 2)], [x.arrays["x"][4:] for x in whole[4:]])


@pytest.mark.parametrize(
    "settings", [{"accumulate": 2, "optimizer__sam": 0.1}, {"parallel": "pmap", "weighting__name": "uniform"}]
)
def test_each_row_gets_its_own_carry_back(tmp_path, settings):
    state = jaxtrain.train(config(stop_at=6, **settings), tmp_path)
    np.testing.assert_allclose(state.carry, sum(batch.arrays["x"] for batch in batches(3, 3)), 1e-6)


def test_a_resume_within_a_sequence_is_exact(tmp_path):
    jaxtrain.train(config(stop_at=5), tmp_path / "a")
    assert_same_bits(jaxtrain.train(config(), tmp_path / "a"), jaxtrain.train(config(), tmp_path / "b"))


def test_a_skipped_step_resets_the_carry():
    plan, batch = jaxtrain.Plan.from_config(make_task(config()), config()), batches(0, 1)[0].arrays
    state, _ = stepper(plan)(jaxtrain.init_state(plan, make_task(config()).init(None)), batch)
    assert state.carry.all()
    assert not stepper(plan)(state, batch | {"x": batch["x"] * np.nan})[0].carry.any()
