"""What GPUs and TPUs are given to run. Lowering needs neither."""

import re
from functools import partial

import jax
import pytest

import jaxtrain
from jaxtrain.data.loader import Loader
from jaxtrain.engine.step.state import Plan, init_state
from jaxtrain.engine.step.train_step import train_step
from jaxtrain.engine.trainer import variable_shapes
from jaxtrain.recipes.vos.task import make_task


@pytest.fixture(scope="module")
def traced_step():
    config = jaxtrain.load_config("vos:aott", {"batch_size": 1, "data.crop": 65, "precision": "bf16"})
    task = make_task(config)
    plan, batch = Plan.from_config(task, config), next(Loader(task.source, 0, 1).batches()).arrays
    state = jax.eval_shape(partial(init_state, plan), variable_shapes(task))
    return jax.jit(partial(train_step, plan, phase=task.phase(0))).trace(state, batch)


@pytest.mark.xdist_group("platforms")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_holds_no_cpu_workaround(traced_step, platform):
    text = traced_step.lower(lowering_platforms=(platform,)).as_text(debug_info=True)
    assert not re.findall("_shifted_sum|_cpu_input_gradient|_cpu_kernel_gradient|by_row|optimization_barrier", text)
    assert "feature_group_count = 1024" in text
    products = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert all("xbf16>" in line and "xf32>" not in line for line in products)
