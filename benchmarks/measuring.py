"""What the benchmarks share: running the command line, timing, and counting arithmetic."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.typing import DTypeLike

from jaxtrain import Plan, compute_dtype, init_state, load_config, train_step
from jaxtrain.engine.build import build, make_loader
from jaxtrain.engine.initialize import variable_shapes

MAIN = Path(__file__).parent.parent / "main.py"
UNWATCHED = ["--config.eval_every=-1", "--config.picture_every=-1", "--config.model.pretrained="]


def spread(values: Sequence[float], digits: int = 3) -> str:
    """The median and the range."""
    low, median, high = np.percentile(values, [0, 50, 100])
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def command(flags: Sequence[str], awaited: Path, cache: Path | None = None) -> float:
    """Runs the command line to its end. Returns how long it took to write something into the `awaited` file."""
    environment = os.environ | ({"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {})
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, MAIN, *flags], env=environment) as process:
        while process.poll() is None and not (awaited.exists() and awaited.stat().st_size):
            time.sleep(0.05)
        waited = time.perf_counter() - started
    if process.returncode:
        sys.exit(process.returncode)
    return waited


def reports(workdir: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def train(spec: str, overrides: dict[str, Any], workdir: Path) -> list[dict[str, Any]]:
    """Trains through the command line, without evaluations or pictures, and returns the rows of the log."""
    settings = {"eval_every": -1, "picture_every": -1} | overrides
    flags = [f"--config={spec}", f"--workdir={workdir}", *(f"--config.{x}={y}" for x, y in settings.items())]
    command(flags, workdir / "metrics.jsonl")
    return reports(workdir)


class StepTiming(NamedTuple):
    times: list[float]  # The mean seconds of a step, in each report but the first.
    data_wait: float  # The share of that time.
    peak_gb: float
    work: float  # The FLOPs of one device's step.
    rate: float  # The FLOP/s of a large matrix product.

    def __str__(self) -> str:
        return (
            f"{spread(self.times)} s a step, {self.data_wait:.1%} of it waiting for data, peak {self.peak_gb:.2f} GB; "
            f"{self.work / 1e9:.1f} GFLOP, {self.work / np.median(self.times) / self.rate:.0%} of a matrix product's "
            f"{self.rate / 1e9:.0f} GFLOP/s"
        )


def time_step(spec: str, overrides: dict[str, Any]) -> StepTiming:
    """Times a config's training step in the command line's own loop."""
    with tempfile.TemporaryDirectory() as workdir:
        rows = train(spec, overrides, Path(workdir))[1:]
    task, config = build(load_config(spec, overrides))
    plan, batch = Plan.from_config(task, config), next(make_loader(task, config).batches()).arrays
    state = jax.eval_shape(partial(init_state, plan), variable_shapes(task))
    work = flops(partial(train_step, plan, phase=task.phase(0)), state, batch) / jax.device_count()
    times, waits = ([row[f"time/{name}_s"] for row in rows] for name in ("step", "data_wait"))
    rate = matmul_rate(compute_dtype(config.precision))
    return StepTiming(times, sum(waits) / sum(times), rows[-1]["memory/peak_gb"], work, rate)


def matmul_rate(dtype: DTypeLike) -> float:
    """The best FLOP/s of a large matrix product."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x, product = (
        jax.random.normal(jax.random.key(0), (side, side), dtype),
        jax.jit(partial(jnp.matmul, precision="highest")),
    )
    return 2 * side**3 / min(seconds(lambda: product(x, x)) for _ in range(20))


def flops(function: Callable, *arguments: Any) -> float:
    """Of the function's matrix products and convolutions. XLA's own estimate counts a loop's body only once."""
    return _flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def _flops(program: Jaxpr) -> float:
    total = 0.0
    for operation in program.eqns:
        name, settings = operation.primitive.name, operation.params
        shapes = [x.aval.shape for x in (*operation.invars, *operation.outvars)]  # type: ignore[attr-defined]
        if name == "dot_general":
            total += 2 * math.prod(shapes[2]) * math.prod(shapes[0][i] for i in settings["dimension_numbers"][0][0])
        elif name == "conv_general_dilated":
            taps = math.prod(shapes[1]) / shapes[1][settings["dimension_numbers"].rhs_spec[0]]
            total += 2 * math.prod(shapes[2]) * taps / math.prod(settings["lhs_dilation"])
        elif name == "cond":  # The last branch of a choice by platform is the plain spelling.
            total += _flops(settings["branches"][-1].jaxpr)
        else:
            total += settings.get("length", 1) * sum(map(_flops, jaxprs_in_params(settings)))
    return total
