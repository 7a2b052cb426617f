"""Times a VOS model in training and in tracking, with random weights.

python benchmarks/vos.py --model=deaott --set data.root=DAVIS
python benchmarks/vos.py --model=r50_deaotl --parts=training --set batch_size=4 --set data.crop=465
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from time import process_time

from jaxtrain import runtime

runtime.configure()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The timed commands need the GPU too.

import jax
import numpy as np
from absl import app, flags
from measuring import UNWATCHED, command, flops, matmul_rate, reports, seconds, spread
from ml_collections import ConfigDict

from jaxtrain.config.loading import load_config
from jaxtrain.data.images import write_picture
from jaxtrain.data.loader import Loader
from jaxtrain.data.masks import write_mask
from jaxtrain.data.scenes import Scene
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.engine.step.precision import compute_dtype, resolve_precision
from jaxtrain.engine.step.state import Plan, init_state
from jaxtrain.engine.step.train_step import train_step
from jaxtrain.recipes.vos.aot.inference import input_size
from jaxtrain.recipes.vos.aot.memory import Memory
from jaxtrain.recipes.vos.aot.model import Segmenter
from jaxtrain.recipes.vos.task import make_task
from jaxtrain.recipes.vos.tracker import Tracker
from jaxtrain.weights.files import to_safetensors
from jaxtrain.weights.torch_layout import to_torch

MODEL = flags.DEFINE_string("model", "deaott", "A model preset.")
SETTINGS = flags.DEFINE_multi_string("set", [], "KEY=VALUE for the config.")
PARTS = flags.DEFINE_list("parts", ["training", "tracking", "loader"], "What to time.")
REPEATS = flags.DEFINE_integer("repeats", 8, "Timed reports in each phase of training.")
COLD = flags.DEFINE_boolean("cold", True, "Start from an empty compilation cache, and time that start too.")
_TRACKED_FRAMES, _LOADED_BATCHES = 12, 30


def overrides() -> dict[str, str]:
    defaults = {"batch_size": "2", "data.crop": "257", "log_every": "1"}
    return defaults | dict(setting.split("=", 1) for setting in SETTINGS.value)


def config_flags() -> list[str]:
    return [f"--config=vos:{MODEL.value}", *UNWATCHED, *(f"--config.{x}={y}" for x, y in overrides().items())]


def starts(scratch: Path) -> list[tuple[str, Path | None]]:
    return [("cold", scratch / "cache"), ("cached", scratch / "cache")] if COLD.value else [("cached", None)]


def efficiency(config: ConfigDict, work: float, times: list[float]) -> str:
    rate = matmul_rate(compute_dtype(config.precision))
    return (
        f"{work / 1e9:.0f} GFLOP, {work / np.median(times) / rate:.0%} of a matrix product's {rate / 1e9:.0f} GFLOP/s"
    )


def training(config: ConfigDict, scratch: Path) -> Iterator[str]:
    """The command line's own loop and loader. The first two reports of each phase hold its compilation."""
    per_phase, every = REPEATS.value + 2, config.log_every
    for start, cache in starts(scratch):
        workdir, last = scratch / start, (per_phase * every + 1) * (start == "cold")
        run = [f"--workdir={workdir}", f"--config.steps={2 * per_phase * every}", f"--config.stop_at={last}"]
        waited = command([*config_flags(), *run], workdir / "metrics.jsonl", cache)
        rows = reports(workdir)
        stepping = every * rows[2]["time/step_s"]
        compiling, peak = every * rows[0]["time/step_s"] - stepping, rows[-1]["memory/peak_gb"]
        yield f"{start}: first step at {waited - stepping:.0f} s, {compiling:.0f} s compiling; peak {peak:.2f} GB"

    task = make_task(config)
    plan, batch = Plan.from_config(task, config), next(Loader(task.source, 0, config.batch_size).batches()).arrays
    state = jax.eval_shape(partial(init_state, plan), variable_shapes(task))
    for labels, step, timed in (("true", 0, rows[2:per_phase]), ("predicted", config.steps - 1, rows[per_phase + 2 :])):
        times, waits = ([row[f"time/{name}_s"] for row in timed] for name in ("step", "data_wait"))
        frames = config.batch_size * config.data.clip_length / np.median(times)
        work = flops(partial(train_step, plan, phase=task.phase(step)), state, batch) / jax.device_count()
        yield f"{labels} labels: {spread(times)} s a step, {np.mean(waits):.3f} s of it waiting, {frames:.1f} frames/s"
        yield f"  {efficiency(config, work, times)}"


def tracking(config: ConfigDict, scratch: Path) -> Iterator[str]:
    """480x854 frames with three objects."""
    scene, variables = Scene([0], (480, 854), objects=(3, 3)), jax.jit(make_task(config).init)(jax.random.key(0))
    frames, mask = [scene.render(time)[0] for time in range(_TRACKED_FRAMES + 1)], scene.render(0)[1]
    files = {"weights": scratch / "model.safetensors", "input": scratch / "frames", "mask": scratch / "first.png"}
    files["weights"].write_bytes(to_safetensors(to_torch(variables), {}))
    write_mask(files["mask"], mask)
    for time in range(2):
        write_picture(files["input"] / f"{time}.jpg", frames[time])
    for start, cache in starts(scratch):
        output = scratch / f"{start}_masks"
        predict = ["--mode=predict", f"--output={output}", *(f"--{name}={path}" for name, path in files.items())]
        waited = command([*config_flags(), *predict], output / "1.png", cache)
        yield f"{start}: first predicted mask at {waited:.1f} s"

    tracker, means = Tracker(config, variables), []
    for _ in range(4):
        tracker.reset()
        tracker.track(frames[0], mask)
        means.append(seconds(lambda: [tracker.track(frame) for frame in frames[1:]]) / _TRACKED_FRAMES)
    times = means[1:]  # The first pass compiled.
    yield f"{spread(times, 4)} s a frame, {1 / np.median(times):.1f} frames/s"
    slots = round(1 + np.mean(np.arange(_TRACKED_FRAMES) // config.test.memory_gap))
    yield f"  {efficiency(config, frame_flops(config, variables, slots), times)}"


def frame_flops(config: ConfigDict, variables: dict, slots: int) -> float:
    model = Segmenter.from_config(config)
    images = jax.numpy.zeros((1, *input_size((480, 854), model.aligned), 3), np.uint8)
    labels = images[..., 0]

    def frame(variables: dict, entries: list) -> tuple:
        net = model.bind(variables)
        features, memories = net.encode(images), [Memory.of(entry, slots) for entry in entries]
        x, kept = net.propagate(features.top, memories, jax.random.key(0)[None])  # With keys, all slots count.
        return net.decode(x, features), net.entries(kept, net.embed(labels))

    def reference(variables: dict) -> list:
        net = model.bind(variables)
        return net.refer(net.encode(images).top, net.embed(labels))[1]

    return flops(frame, variables, jax.eval_shape(reference, variables))


def loader(config: ConfigDict, scratch: Path) -> Iterator[str]:
    """On one thread, at the published crop."""
    config = load_config(f"vos:{MODEL.value}", overrides() | {"data.crop": 464 + config.model.aligned})
    with closing(Loader(make_task(config).source, 0, 1).batches()) as batches:
        rates = []
        for _ in range(4):
            started = process_time()
            rates.append(sum(1 for _ in islice(batches, _LOADED_BATCHES)) / (process_time() - started))
    yield f"{spread(rates[1:], 1)} clips/s per core"


def main(_: list[str]) -> None:
    config = load_config(f"vos:{MODEL.value}", overrides())
    print(f"{MODEL.value} in {resolve_precision(config.precision)} on {jax.devices()[0].device_kind}, {overrides()}")
    with tempfile.TemporaryDirectory() as scratch:
        for part in (training, tracking, loader):
            for line in part(config, Path(scratch)) if part.__name__ in PARTS.value else ():
                print(f"{part.__name__:9}{line}", flush=True)


if __name__ == "__main__":
    app.run(main)
