"""Single steps, without the loop."""

from functools import partial

import jax
import numpy as np

from jaxtrain import Plan, init_state, train_step
from tests import toy


def stepper(plan):
    return jax.jit(partial(train_step, plan), static_argnames="phase")


def toy_batch(seed=0, size=8):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda *x: np.stack(x), *(toy.Points().example(i, rng) for i in range(size)))


def toy_start(**overrides):
    config = toy.config(**overrides)
    plan = Plan.from_config(toy.make_task(config), config)
    return stepper(plan), init_state(plan, toy.init(jax.random.key(0)))
