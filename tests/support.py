"""Where the tests' files are."""

import json
import os
import re
import subprocess
import sys
import time
import zlib
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import jax
import numpy as np
import portpicker
import pytest

from jaxtrain import Plan, init_state, train_step
from jaxtrain.engine.build import build, make_loader
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.trees import named_leaves
from jaxtrain.weights.torch_layout import from_torch, to_torch

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "reference" / "cases"  # Small files of the kinds that users bring.


def reference(name):
    path = ROOT / "tests" / "reference" / name
    return json.loads(path.read_bytes()) if path.suffix == ".json" else dict(np.load(path))


def noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def original_tensors(keys, shapes):
    """The weights that the detectors' reference values were computed with. Shapes are padded with zeros."""

    def tensor(key, shape):
        z = noise(key, shape)
        if len(shape) > 1:
            return (0.1 if "conv_offset_mask" in key else 1.3) * z / np.sqrt(z[0].size)
        return 1 + 0.1 * abs(z) if key.endswith("running_var") else key.endswith("weight") + 0.1 * z

    return {key: tensor(key, x[x > 0]).astype(np.float32) for key, x in zip(keys.tolist(), shapes, strict=True)}


def named_noise(shapes):
    """Tensors in PyTorch's layout for variables of these shapes. Each follows from its name."""

    def tensor(name, shape):
        z = noise(name, shape)
        if len(shape) > 1:
            return z * np.sqrt(2 / z[0].size)
        return np.exp(0.2 * z) if name.endswith(("running_var", "weight", "gain")) else 0.1 * z

    zeros = to_torch(jax.tree.map(lambda x: np.zeros(x.shape, np.float32), shapes))
    return {name: np.asarray(tensor(name, x.shape), np.float32) for name, x in zeros.items()}


def real_data(name):
    """A real data set, from the folder that JAXTRAIN_DATA names."""
    path = Path(os.environ.get("JAXTRAIN_DATA", "data")) / name
    if not path.is_dir():
        pytest.skip(f"needs the {name} data set in the folder that JAXTRAIN_DATA names")
    return path.resolve()


def start(*flags, **environment):
    """The command line as a process of its own."""
    command = [sys.executable, ROOT / "main.py", *flags]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stderr=subprocess.PIPE, text=True)


def start_pair(*flags):
    """Two processes with one CPU device each, joined over loopback."""
    joined = [*flags, f"--coordinator=127.0.0.1:{portpicker.pick_unused_port()}", "--num_processes=2"]
    return [start(*joined, f"--process_id={index}", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1") for index in range(2)]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def reported_step(workdir):
    """The last step in the metrics of a run that may be writing them."""
    file = workdir / "metrics.jsonl"
    whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return json.loads(whole_lines[-1])["step"] if whole_lines else 0


def assert_same_bits(first, second):
    np.testing.assert_equal(jax.device_get(named_leaves(first)), jax.device_get(named_leaves(second)))


def read_rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def learned(rows):
    """The rows without what depends on the machine."""
    return [{key: value for key, value in row.items() if not key.startswith(("time/", "memory/"))} for row in rows]


def tame_noise(shapes, gain=1.0):
    """Variables of these shapes that follow from their names, small enough for deep networks without norms."""
    zeros = to_torch(jax.tree.map(lambda x: np.zeros(x.shape, np.float32), shapes))
    tensors = {
        key: noise(key, x.shape) * (gain * x[0].size ** -0.5 if x.ndim > 1 else 0.02) for key, x in zeros.items()
    }
    return from_torch(shapes, tensors, "noise")


def count_parameters(shapes):
    return sum(x.size for x in jax.tree.leaves(shapes["params"]))


def assert_workers_agree(config):
    """Two worker processes give the batches that the loader's threads give."""
    task, config = build(config)
    loader = make_loader(task, config)
    batches = [[batch.arrays for batch in islice(replace(loader, workers=count).batches(1), 2)] for count in (0, 2)]
    np.testing.assert_equal(*batches)


def traced_step(config):
    """The first training step, ready to be lowered for any platform."""
    task, config = build(config)
    plan, batch = Plan.from_config(task, config), next(make_loader(task, config).batches()).arrays
    state = jax.eval_shape(partial(init_state, plan), variable_shapes(task))
    return jax.jit(partial(train_step, plan, phase=task.phase(0))).trace(state, batch)


def products(stablehlo):
    return [line for line in stablehlo.splitlines() if re.search(r"stablehlo\.(dot_general|convolution)", line)]


def snapshot(folder):
    """The content of every file below a folder."""
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
