"""Checks jaxtrain on this machine's accelerators, and writes one table. Each part may fail without ending the others.

python benchmarks/acceptance.py --output=acceptance.md
python benchmarks/acceptance.py --parts=bf16,aott --set data.root=DAVIS

On a CPU the same parts run on a toy model, which only shows that they work.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes use the GPUs in turn.

import jax
import numpy as np
from absl import app, flags
from measuring import time_step, train

from jaxtrain.storage.checkpoint import read_checkpoint

ROOT = Path(__file__).parent.parent
_CLIPS_PER_DEVICE = 4  # One GPU's share of AOT's published batch.
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"


class Outcome(NamedTuple):
    passed: bool
    figures: str


class Devices(NamedTuple):
    platform: str
    number: int
    kind: str


@cache
def devices() -> Devices:
    """Asks another process, because a TPU serves only one at a time and the commands need it."""
    code = "import jax, json; d = jax.devices(); print(json.dumps([d[0].platform, len(d), d[0].device_kind]))"
    return Devices(*json.loads(subprocess.check_output([sys.executable, "-c", code])))


def on_cpu() -> bool:
    return devices().platform == "cpu"


def overrides(**settings: Any) -> dict[str, Any]:
    """Returns the settings with a batch that suits the number of devices. Double underscores stand for dots."""
    batch_size = 4 if on_cpu() else _CLIPS_PER_DEVICE * devices().number
    own = {key.replace("__", "."): value for key, value in settings.items()}
    return {"batch_size": batch_size} | own | dict(setting.split("=", 1) for setting in SETTINGS.value)


def deterministic() -> None:
    """Makes the commands that this process starts repeatable on a GPU."""
    if devices().platform == "gpu":
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}"


def reference_values(*tests: str) -> Outcome:
    platform = "cuda" if devices().platform == "gpu" else devices().platform
    deterministic()
    # The tests call networks directly, without the engine that would ask for float32 products.
    environment = os.environ | {"JAX_PLATFORMS": platform, "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    chosen = ["tests/recipes/vos/test_losses.py"] if on_cpu() else tests
    workers = "4" if platform == "cuda" else "0"
    command = [sys.executable, "-m", "pytest", "-q", "-n", workers, "--dist=loadgroup", *chosen]
    result = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    print(result.stdout, file=sys.stderr)
    return Outcome(result.returncode == 0, result.stdout.strip().splitlines()[-1])


def mixed_precision(precision: str) -> Outcome:
    with tempfile.TemporaryDirectory() as workdir:
        rows = train("vos:smoke" if on_cpu() else "vos", overrides(precision=precision, log_every=5), Path(workdir))
    first, last = (rows[index]["train/loss"] for index in (0, -1))
    skipped, steps = int(rows[-1]["train/skipped"]), rows[-1]["step"]
    passed = last < 0.8 * first and skipped <= (10 if precision == "fp16" else 0)
    return Outcome(passed, f"loss {first:.3f} to {last:.3f} in {steps} steps, {skipped} skipped")


def exact_resume() -> Outcome:
    deterministic()
    with tempfile.TemporaryDirectory() as scratch:
        for name, stop_at in (("whole", 0), ("resumed", 11), ("resumed", 0)):
            train("vos:smoke", overrides(steps=30, stop_at=stop_at), Path(scratch, name))
        whole, resumed = (
            read_checkpoint(Path(scratch, name, "checkpoints/30")).arrays for name in ("whole", "resumed")
        )
    differing = sum(whole[name].tobytes() != resumed[name].tobytes() for name in whole)
    return Outcome(differing == 0, f"{differing} of {len(whole)} arrays differ")


def throughput(spec: str, **settings: Any) -> Outcome:
    """It passes if the devices wait for data in less than a tenth of the time. On a CPU, any wait passes."""
    if on_cpu():
        spec, timed = "vos:smoke", overrides(steps=30, log_every=5)
    else:
        timed = overrides(epochs=0, steps=10_000, stop_at=80, log_every=10, model__pretrained="", **settings)
    timing = time_step(spec, timed)
    clips_per_s = int(timed["batch_size"]) / np.median(timing.times)
    return Outcome(timing.data_wait < 0.1 or on_cpu(), f"{spec}: {clips_per_s:.1f} clips/s, {timing}")


_VOS_TESTS = "tests/recipes/vos"
PARTS: dict[str, Callable[[], Outcome]] = {
    "operations": partial(reference_values, "tests/nn"),
    "aot_values": partial(reference_values, *(f"{_VOS_TESTS}/test_{x}.py" for x in ("losses", "model", "tracker"))),
    "aot_gradients": partial(reference_values, f"{_VOS_TESTS}/test_objective.py"),
    "sam2_values": partial(reference_values, f"{_VOS_TESTS}/sam2"),
    "bf16": partial(mixed_precision, "bf16"),
    "fp16": partial(mixed_precision, "fp16"),
    "resume": exact_resume,
    "aott": partial(throughput, "vos:aott"),
    "aott_fused": partial(throughput, "vos:aott", model__fused_attention=True),
    "deaott": partial(throughput, "vos:deaott"),
    "r50_deaotl": partial(throughput, "vos:r50_deaotl"),
    "sam2": partial(throughput, "vos:sam2_tiny", model__image_size=512, model__dropout=0),
    "sam2_fused": partial(
        throughput, "vos:sam2_tiny", model__image_size=512, model__dropout=0, model__fused_attention=True
    ),
}
CHOSEN = flags.DEFINE_list("parts", list(PARTS), "The parts to run.")
SETTINGS = flags.DEFINE_multi_string("set", [], "KEY=VALUE for every config.")
OUTPUT = flags.DEFINE_string("output", "acceptance.md", "The table, which is written again after each part.")
LIMIT = flags.DEFINE_integer("limit", 570, "The seconds after which a part is stopped.")
_INSIDE = flags.DEFINE_string("inside", "", "Run this one part here, and print its outcome as JSON.")
flags.register_validator("parts", lambda names: set(names) <= set(PARTS), f"Choose from: {', '.join(PARTS)}.")


def run_apart(name: str) -> Outcome:
    """Runs a part in a process of its own, so that a crash or a hang ends only that part."""
    command = [sys.executable, __file__, f"--inside={name}", *(f"--set={setting}" for setting in SETTINGS.value)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            printed, _ = process.communicate(timeout=LIMIT.value)
        except subprocess.TimeoutExpired:
            return Outcome(False, f"stopped after {LIMIT.value} s")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        return Outcome(False, f"exit status {process.returncode}; its error is in the log")
    return Outcome(*json.loads(printed.splitlines()[-1]))


def main(_: list[str]) -> int:
    if _INSIDE.value:
        print(json.dumps(PARTS[_INSIDE.value]()))
        return 0
    lines = [
        f"{devices().number} x {devices().kind}, JAX {jax.__version__}",
        "",
        "| Part | Result | Figures | Time |",
        "|---|---|---|---|",
    ]
    failures = 0
    for name in CHOSEN.value:
        started = time.monotonic()
        passed, figures = run_apart(name)
        failures += not passed
        lines.append(
            f"| {name} | {'passed' if passed else 'FAILED'} | {figures} | {time.monotonic() - started:.0f} s |"
        )
        Path(OUTPUT.value).write_text("\n".join(lines) + "\n", encoding="utf-8")
    print("\n".join(lines))
    return int(failures > 0)


if __name__ == "__main__":
    app.run(main)
