"""What the host adds to a step, and how the loader's workers scale, at AOT's published batch of 16 clips at crop 465.

python benchmarks/feeding.py --set data.root=DAVIS

A sleep stands in for the device. It blocks the loop, so all of the host's work counts, even what a GPU would overlap.
"""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from absl import app, flags, logging
from measuring import reports, seconds, spread
from ml_collections import ConfigDict

import jaxtrain
from jaxtrain.engine.build import make_loader
from jaxtrain.engine.parallel.data_parallel import ParallelSteps

SETTINGS = flags.DEFINE_multi_string("set", [], "KEY=VALUE for the config.")
SLEEP_S = flags.DEFINE_float("sleep", 0.1, "The length of a step.")
WORKERS = flags.DEFINE_list("workers", ["1", "2"], "The numbers of workers to compare, in turns.")
_REPORTS, _TURNS, _BATCHES_PER_TURN = 6, 3, 8


def host_overhead(config: ConfigDict) -> list[float]:
    """Returns the milliseconds that the loop and the standard hooks add to a step, if the clips are in memory."""
    task = jaxtrain.make_task(config)
    clip = task.source().example(0, np.random.default_rng(0))
    real_step = partial(jaxtrain.train_step, jaxtrain.Plan.from_config(task, config), phase=task.phase(0))
    slept: list[float] = []
    shapes: list[dict] = []

    def sleeping_step(steps: ParallelSteps, number: int) -> Callable:
        def step(state: jaxtrain.TrainState, batch: dict) -> tuple:
            if not shapes:
                _, metrics = jax.eval_shape(real_step, state, batch)
                shapes.append(jax.tree.map(lambda x: jax.numpy.ones(x.shape, x.dtype), metrics))
            slept.append(seconds(lambda: time.sleep(SLEEP_S.value)))
            return state, shapes[0]

        return step

    in_memory: Any = replace(task, source=lambda: [clip] * 1000, phase=lambda step: task.phase(0))
    with tempfile.TemporaryDirectory() as workdir, patch.object(ParallelSteps, "__call__", sleeping_step):
        jaxtrain.train(config, workdir, task=in_memory)
        times = [row["time/step_s"] for row in reports(Path(workdir))]
    return (1000 * (times - np.reshape(slept, (len(times), -1)).mean(1)))[1:].tolist()


def clips_per_s(config: ConfigDict, workers: int) -> float:
    loader = replace(make_loader(jaxtrain.make_task(config), config), workers=workers)
    with closing(loader.batches()) as batches:
        for _ in islice(batches, 3):  # The workers start, and what they loaded ahead is used up.
            pass
        taken = seconds(lambda: sum(1 for _ in islice(batches, _BATCHES_PER_TURN)))
    return _BATCHES_PER_TURN * config.batch_size / taken


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    settings: dict[str, Any] = {"log_every": 20, "steps": 20 * _REPORTS, "eval_every": -1, "picture_every": -1}
    settings |= {"model.pretrained": "", "precision": "fp16"}  # In fp16 the step's unchanged counts raise no warning.
    config = jaxtrain.load_config("vos:aott", settings | dict(setting.split("=", 1) for setting in SETTINGS.value))
    print(f"{config.batch_size} clips at crop {config.data.crop}, on {os.cpu_count()} cores")
    print(f"The host adds {spread(host_overhead(config), 2)} ms to a step.")
    rates = np.array([[clips_per_s(config, int(count)) for count in WORKERS.value] for _ in range(_TURNS)]).T
    for count, own in zip(WORKERS.value, rates, strict=True):
        print(f"{count} workers: {spread(own, 1)} clips/s, {spread(own / rates[0], 2)} times the first")


if __name__ == "__main__":
    app.run(main)
