"""Times a VOS model's training step and its inference per frame, with random weights on generated scenes.

python benchmarks/vos.py --model=deaott --batch_size=2 --crop=257
python benchmarks/vos.py --model=deaotl --long_video=3000
"""

import time
from collections.abc import Callable
from functools import partial

from jaxtrain import runtime

runtime.configure()

import jax
import numpy as np
from absl import app, flags
from ml_collections import ConfigDict

from jaxtrain.config import load_config
from jaxtrain.data.loader import Loader
from jaxtrain.data.scenes import Scene
from jaxtrain.engine import devices
from jaxtrain.engine.hooks.measure import peak_memory_gb
from jaxtrain.engine.precision import resolve_precision
from jaxtrain.engine.state import Plan, init_state
from jaxtrain.engine.task import Task, Variables
from jaxtrain.recipes.vos.task import make_task
from jaxtrain.recipes.vos.tracker import Tracker

MODEL = flags.DEFINE_string("model", "deaott", "A model preset.")
PRECISION = flags.DEFINE_string("precision", "auto", "auto, fp32, bf16 or fp16.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 2, "Clips of five frames per step.")
CROP = flags.DEFINE_integer("crop", 257, "The side of the training crop.")
REPEATS = flags.DEFINE_integer("repeats", 8, "Timed steps, and timed frames.")
LONG_VIDEO = flags.DEFINE_integer("long_video", 0, "Instead, track this many frames.")
SIZE = flags.DEFINE_list("size", ["480", "854"], "The height and width of the tracked frames.")
WARM_UP = 3


def report(name: str, call: Callable[[], object]) -> None:
    seconds = []
    for _ in range(WARM_UP + REPEATS.value):
        started = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - started)
    low, median, high = np.percentile(seconds[WARM_UP:], [0, 50, 100])
    print(f"{name}: {median:.4f} s ({low:.4f}-{high:.4f}); warm-up, with compilation, {sum(seconds[:WARM_UP]):.0f} s")


def start_tracking(config: ConfigDict, variables: Variables) -> tuple[Scene, Tracker]:
    height, width = map(int, SIZE.value)
    scene, tracker = Scene([0], (height, width), objects=(3, 3)), Tracker(config, variables)
    tracker.track(*scene.render(0))
    return scene, tracker


def time_long_video(config: ConfigDict, variables: Variables) -> None:
    scene, tracker = start_tracking(config, variables)
    tracker.track(scene.render(1)[0])  # Compiles.
    started = time.perf_counter()
    for count in range(1, LONG_VIDEO.value + 1):
        tracker.track(scene.render(count + 1)[0])
        if count % 1000 == 0 or count == LONG_VIDEO.value:
            seconds = (time.perf_counter() - started) / count
            print(f"{count} frames: {seconds:.4f} s each, peak {peak_memory_gb():.2f} GB")


def time_inference(config: ConfigDict, variables: Variables) -> None:
    scene, tracker = start_tracking(config, variables)
    frames = iter([scene.render(time + 1)[0] for time in range(WARM_UP + REPEATS.value)])
    report(f"frame of {'x'.join(SIZE.value)} with three objects", lambda: tracker.track(next(frames)))


def time_training(config: ConfigDict, task: Task, variables: Variables) -> None:
    plan, mesh = Plan.from_config(task, config), devices.all_devices()
    state = devices.replicate(jax.jit(partial(init_state, plan))(variables), mesh)
    step = devices.parallel_steps(plan, mesh, config.parallel)(task.phase(0))
    batch = next(Loader(task.source(), config.seed, config.batch_size).batches()).arrays

    def one_step() -> object:
        nonlocal state
        state, _ = step(state, batch)
        return state

    report(f"step on {config.batch_size} clips of {config.data.clip_length} x {config.data.crop}^2", one_step)


def main(_: list[str]) -> None:
    settings = {"precision": PRECISION.value, "batch_size": BATCH_SIZE.value, "data.crop": CROP.value}
    config = load_config(f"vos:{MODEL.value}", settings)
    task = make_task(config)
    print(f"{MODEL.value} in {resolve_precision(config.precision)} on {jax.devices()[0].device_kind}")
    variables = jax.jit(task.init)(jax.random.key(0))
    if LONG_VIDEO.value:
        time_long_video(config, variables)
        return
    time_training(config, task, variables)
    print(f"peak memory so far: {peak_memory_gb():.1f} GB")
    time_inference(config, variables)


if __name__ == "__main__":
    app.run(main)
