"""What GPUs and TPUs are given to run. Lowering needs neither."""

from functools import partial

import jax
import pytest

import jaxtrain
from jaxtrain.data.loader import Loader
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.engine.step.state import Plan, init_state
from jaxtrain.engine.step.train_step import train_step
from jaxtrain.recipes.vos.task import make_task

pytestmark = pytest.mark.xdist_group("platforms")
# The depthwise convolution, the sums per class, and the barriers of kernel gradients and of `computed_once`.
CPU_WORKAROUNDS = ["_cpu_depthwise_conv", "scatter_add_row", "optimization_barrier"]


@pytest.fixture(scope="module")
def traced_step():
    config = jaxtrain.load_config("vos:aott", {"batch_size": 1, "data.crop": 65, "precision": "bf16"})
    task = make_task(config)
    plan, batch = Plan.from_config(task, config), next(Loader(task.source, 0, 1).batches()).arrays
    state = jax.eval_shape(partial(init_state, plan), variable_shapes(task))
    return jax.jit(partial(train_step, plan, phase=task.phase(0))).trace(state, batch)


def lowered(traced_step, platform):
    return traced_step.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


def test_the_cpus_step_shows_every_workaround(traced_step):
    """Without this, renaming a function would make the next test pass unnoticed."""
    text = lowered(traced_step, "cpu")
    assert [name for name in CPU_WORKAROUNDS if name not in text] == []


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_step_holds_no_cpu_workaround(traced_step, platform):
    text = lowered(traced_step, platform)
    assert [name for name in CPU_WORKAROUNDS if name in text] == []
    assert "feature_group_count = 1024" in text
    products = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert products
    assert all("xbf16>" in line and "xf32>" not in line for line in products)
