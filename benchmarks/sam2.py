"""SAM 2.1's time per frame and peak memory on a stream, with its published weights.

python benchmarks/sam2.py --size=512 --objects=2 --frames=1000
"""

import time

from jaxtrain import runtime

runtime.configure()

from absl import app, flags
from measuring import spread

import jaxtrain
from jaxtrain.data.scenes import Scene
from jaxtrain.engine.hooks.measure import peak_memory_gb

MODEL = flags.DEFINE_string("model", "sam2_tiny", "A model preset.")
SIZE = flags.DEFINE_integer("size", 512, "The side of the network's input.")
OBJECTS = flags.DEFINE_integer("objects", 2, "The number of tracked objects.")
FRAMES = flags.DEFINE_integer("frames", 100, "The length of the stream.")
_FRAMES_PER_REPORT = 100


def main(_: list[str]) -> None:
    tracker = jaxtrain.Tracker.load(config=f"vos:{MODEL.value}", overrides={"model.image_size": SIZE.value})
    scene = Scene([0], (480, 854), objects=(OBJECTS.value, OBJECTS.value))
    tracker.track(*scene.render(0))
    seconds = []
    for count in range(1, FRAMES.value + 1):
        frame, _labels = scene.render(abs((count + 20) % 40 - 20))  # The scene plays back and forth.
        started = time.perf_counter()
        tracker.track(frame)
        seconds.append(time.perf_counter() - started)
        if count % _FRAMES_PER_REPORT == 0 or count == FRAMES.value:
            recent = spread(seconds[-_FRAMES_PER_REPORT:])
            print(
                f"{count} frames, {len(tracker.ids)} objects: {recent} s per frame, peak memory {peak_memory_gb()} GB"
            )


if __name__ == "__main__":
    app.run(main)
