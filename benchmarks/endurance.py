"""What only long runs show.

python benchmarks/endurance.py video --model=deaotl     time and memory over 3,000 tracked frames
python benchmarks/endurance.py memory                   memory over 2,000 steps of the quick start
python benchmarks/endurance.py checkpoints              the cost of saving r50_deaotl every 100 steps
"""

import tempfile
import time
from pathlib import Path

from jaxtrain import runtime

runtime.configure()

import jax
import numpy as np
from absl import app, flags
from measuring import UNWATCHED, command, reports, spread

import jaxtrain
from jaxtrain.data.scenes import Scene
from jaxtrain.engine.hooks.measure import peak_memory_gb
from jaxtrain.recipes.vos.task import make_task

MODEL = flags.DEFINE_string("model", "r50_deaotl", "A model preset.")
SIZE = flags.DEFINE_list("size", ["480", "854"], "The height and width of the tracked frames.")
CROP = flags.DEFINE_integer("crop", 257, "The training crop while saving.")
_SAVES, _STEPS_PER_SAVE = 4, 6


def video(scratch: Path) -> None:
    config, (height, width) = jaxtrain.load_config(f"vos:{MODEL.value}"), map(int, SIZE.value)
    scene = Scene([0], (height, width), objects=(3, 3))
    tracker = jaxtrain.Tracker(config, jax.jit(make_task(config).init)(jax.random.key(0)))
    tracker.track(*scene.render(0))
    frames = [scene.render(time)[0] for time in (*range(20), *range(20, 0, -1))]
    for frame in frames[1:10]:  # These compile.
        tracker.track(frame)
    started = time.perf_counter()
    for count in range(1, 3001):
        tracker.track(frames[(count + 9) % len(frames)])
        if count % 1000 == 0:
            each = (time.perf_counter() - started) / count
            print(f"{count} frames: {each:.4f} s each, peak {peak_memory_gb():.3f} GB")


def memory(scratch: Path) -> None:
    command(["--config=vos", f"--workdir={scratch}", "--config.steps=2000"], scratch / "metrics.jsonl")
    for row in reports(scratch):
        if row["step"] % 250 == 0:
            print(f"step {row['step']}: peak {row['memory/peak_gb']:.3f} GB")


def checkpoints(scratch: Path) -> None:
    """A save costs less than steps vary over a hundred, so the steps that it overlaps are compared with the next."""
    settings = {"batch_size": 2, "data.crop": CROP.value, "log_every": 1, "checkpoint.every": _STEPS_PER_SAVE}
    settings |= {"checkpoint.keep": 1, "stop_at": (_SAVES + 1) * _STEPS_PER_SAVE}
    run = [f"--config=vos:{MODEL.value}", f"--workdir={scratch}", *UNWATCHED]
    command([*run, *(f"--config.{key}={value}" for key, value in settings.items())], scratch / "metrics.jsonl")
    times = np.reshape([row["time/step_s"] for row in reports(scratch)], (_SAVES + 1, 2, -1))[1:]
    costs, step = times[:, 0].sum(1) - times[:, 1].sum(1), np.median(times[:, 1])
    print(f"A step takes {step:.3f} s and a save adds {spread(costs)} s: {np.median(costs) / (100 * step):.2%} of 100.")


def main(arguments: list[str]) -> None:
    benchmarks = {function.__name__: function for function in (video, memory, checkpoints)}
    if len(arguments) != 2 or arguments[1] not in benchmarks:
        raise app.UsageError(f"Name one of {', '.join(benchmarks)}.")
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments[1]](Path(scratch))


if __name__ == "__main__":
    app.run(main)
