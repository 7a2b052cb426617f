"""A custom training loop around `train_step`, for the task of `new_task.py`, with sharpness-aware minimisation.

python own_loop.py
"""

from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxtrain

config = jaxtrain.load_config(str(Path(__file__).with_name("new_task.py")), {"steps": 300, "optimizer.sam": 0.05})
task = jaxtrain.make_task(config)
plan = jaxtrain.Plan.from_config(task, config)
state = jaxtrain.init_state(plan, task.init(jax.random.key(config.seed)))
step = jax.jit(partial(jaxtrain.train_step, plan))

source, rng = task.source(), np.random.default_rng(config.seed)
for number in range(1, config.steps + 1):
    examples = [source.example(entry, rng) for entry in rng.integers(len(source), size=config.batch_size)]
    state, metrics = step(state, jax.tree.map(lambda *x: np.stack(x), *examples))
    if number % 100 == 0:
        print(f"step {number}: loss {metrics['loss'].compute():.4f}")

assert task.evaluator
print(f"error {task.evaluator()(state.final_variables).scores['error']:.4f}")
