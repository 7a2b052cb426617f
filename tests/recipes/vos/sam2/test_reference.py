"""SAM 2.1's inference against the values of its authors' code, with the published tiny weights."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from jaxtrain import Tracker, load_config
from jaxtrain.nn.imagenet import imagenet_normalise
from jaxtrain.recipes.vos.sam2 import inference, segmenter
from jaxtrain.recipes.vos.sam2.memory import ObjectMemory
from jaxtrain.recipes.vos.sam2.model import ABSENT_LOGIT
from jaxtrain.recipes.vos.sam2.positions import sine_code
from jaxtrain.recipes.vos.sizes import resize_smoothly
from tests.recipes.vos.sam2.original import TINY, as_grid, read, sample, tiny_variables
from tests.support import reference

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
CASES = reference("sam2/cases.json")
TOLERANCES = {
    "frame": 0,
    "logits": 2e-3,
    "four": 2e-3,
    "score": 3e-4,
    "decoder_score": 3e-4,
    "iou": 5e-5,
    "pointer": 2e-4,
    "entry": 5e-4,
}


@jax.jit
def decoder_outputs(variables, features, image, points):
    net = TINY.bind(variables)
    decoded = net.decode(image, points)
    return net.masks(decoded, features)[0].transpose(1, 2, 0), decoded.ious[0], decoded.score[0]


class Replay:
    """Takes a case's steps in the original's order, in which a frame may be visited again."""

    def __init__(self, case, monkeypatch):
        self.case = case
        self.segmenter = segmenter.Segmenter(TINY, tiny_variables(), case["size"], case["interactive"])
        self.prompted, self.tracked, self.conditioned, self.logits, self.rows = {}, {}, {}, {}, []
        segment = inference.segment

        def spy(model, variables, features, image, points, *options):
            self.decoded = decoder_outputs(variables, features, image, points)
            return segment(model, variables, features, image, points, *options)

        monkeypatch.setattr(inference, "segment", spy)
        monkeypatch.setattr(segmenter, "fill_holes", lambda logits: logits)  # The reference values have it off.

    def encode(self, time):
        return self.segmenter.encode(read(self.case["frames"][time]))

    def memory(self, time, direction):
        prompted, tracked = (
            {direction * then: kept for then, kept in frames.items()} for frames in (self.prompted, self.tracked)
        )
        return ObjectMemory(4, min(len(self.case["frames"]), 16), prompted, tracked).read(direction * time)

    def take(self, step):
        if "track" in step:
            first, last = step["track"]
            direction = 1 if last >= first else -1
            for time in range(first, last + direction, direction):
                frame = self.encode(time)
                [(self.conditioned[time], result)] = self.segmenter.propagate(frame, [self.memory(time, direction)])
                self.record(time, frame, result, is_prompted=False)
            return
        time, frame = step["frame"], self.encode(step["frame"])
        if "mask" in step:
            result = self.segmenter.from_mask(frame, read(step["mask"]) == step["id"])
        else:
            earlier = self.conditioned.get(time), self.logits.get(time)
            result = self.segmenter.from_points(frame, np.array(step["points"]), (480, 854), *earlier)
        self.record(time, frame, result, is_prompted=True)

    def record(self, time, frame, result, is_prompted):
        remembered = self.segmenter.remember(frame, result, is_prompted)
        (self.prompted if is_prompted else self.tracked)[time] = remembered
        self.logits[time] = result.logits
        every, (four, ious, score) = self.case["every"], self.decoded
        self.rows.append(
            {
                "frame": time,
                "logits": result.logits[0, ::every, ::every],
                "four": sample(four),
                "score": result.score[0],
                "decoder_score": score,
                "iou": ious,
                "pointer": result.pointer[0],
                "entry": sample(as_grid(remembered.entry)),
            }
        )


@pytest.mark.parametrize("name", CASES)
def test_one_object(name, monkeypatch):
    expected, replay = reference("sam2/cases.npz"), Replay(CASES[name], monkeypatch)
    for step in CASES[name]["steps"]:
        replay.take(step)
    for array, tolerance in TOLERANCES.items():
        assert_allclose([row[array] for row in replay.rows], expected[f"{name}_{array}"], 0, tolerance, err_msg=array)
    masks = [read(step["mask"]) == step["id"] for step in CASES[name]["steps"] if "mask" in step]
    for mask, given in zip(masks, expected.get(f"{name}_given", ()), strict=True):
        np.testing.assert_array_equal(resize_smoothly(mask, given.shape) >= 0.5, given)


@pytest.mark.parametrize("size", [256, 1024])
def test_stages(size, monkeypatch):
    case, variables = CASES[f"mask_{size}"], tiny_variables()
    image = np.asarray(Image.fromarray(read(case["frames"][0])).resize((size, size), Image.Resampling.BICUBIC))[None]

    @jax.jit
    def encode(variables):
        features, state = TINY.apply(variables, image, method="encode", capture_intermediates=True)
        backbone = state["intermediates"]["vision_encoder.backbone"]
        stages = {f"stage{number}": maps for number, maps in enumerate(backbone["__call__"][0], 1)}
        return stages | {"s4": features.stride4, "s8": features.stride8, "f": features.top}

    replay = Replay(case, monkeypatch)
    for step in (case["steps"][0], {"track": [1, 1]}):
        replay.take(step)
    maps = {name: value[0] for name, value in encode(variables).items()} | {
        "input": imagenet_normalise(image)[0],
        "sine256": as_grid(sine_code(size // 16, 256)),
        "sine64": as_grid(sine_code(size // 16, 64)),
        "fourier": as_grid(TINY.bind(variables).prompt_encoder.grid_code(size // 16)),
        "layer0_self": as_grid(replay.encode(1).prepared.x),
        "conditioned": replay.conditioned[1][0],
    }
    expected = reference("sam2/features.npz")
    for name, value in maps.items():
        assert_allclose(sample(value), expected[f"{name}_{size}"], 0, 5e-4, err_msg=name)


def streaming_tracker(size, **options):
    config = load_config("vos:sam2_tiny", {"model.image_size": size, "test.extras": False} | options)
    return Tracker(config, tiny_variables())


def prompt_arguments(step):
    if "mask" in step:
        mask = read(step["mask"]) == step["id"]
        return {"mask": mask} if mask.any() else {"absent": [1]}
    rows = np.array(step["points"])
    clicks = {"points": {1: rows[rows[:, 2] == 1, :2]}, "negative_points": {1: rows[rows[:, 2] == 0, :2]}}
    return clicks | ({"boxes": {1: rows[:2, :2].ravel()}} if rows[0, 2] == 2 else {})


@pytest.mark.parametrize("name", ["click_256", "box_and_clicks", "correction", "two_masks", "empty_mask", "long"])
def test_the_public_tracker_takes_the_same_way(name):
    case, expected = CASES[name], reference("sam2/cases.npz")
    prompts = {step["frame"]: prompt_arguments(step) for step in case["steps"] if "frame" in step}
    last_logits = dict(zip(expected[f"{name}_frame"], expected[f"{name}_logits"], strict=True))
    tracker = streaming_tracker(case["size"])
    tracker.reset(len(case["frames"]))
    for time, file in enumerate(case["frames"]):
        tracker.track(read(file), **prompts.get(time, {}))
        logits = tracker._video.segmentations[1].logits[0, :: case["every"], :: case["every"]]
        assert_allclose(logits, last_logits[time], 0, TOLERANCES["logits"], err_msg=f"frame {time}")


@pytest.mark.parametrize("object_batch", [1, 8])
@pytest.mark.parametrize(
    ("name", "frames", "masks"),
    [
        (
            "pair",
            "DAVIS-first-frame/JPEGImages/480p/horsejump-high",
            "DAVIS-first-frame/Annotations/480p/horsejump-high",
        ),
        ("late", "late-objects/JPEGImages/judo", "late-objects/Annotations/judo"),
    ],
)
def test_several_objects(name, frames, masks, object_batch):
    expected = {key.removeprefix(f"{name}_"): value for key, value in reference("sam2/videos.npz").items()}
    tracker = streaming_tracker(256, **{"test.object_batch": object_batch})
    tracker.reset(len(expected["labels"]))
    for time, expected_labels in enumerate(expected["labels"]):
        frame, new_ids = read(f"{frames}/{time:05d}.jpg"), 1 + np.flatnonzero(expected["given_at"] == time)
        mask = read(f"{masks}/{time:05d}.png") if len(new_ids) else None
        if mask is not None and mask.shape != frame.shape[:2]:
            # One of judo's masks is a column short. The given one, enlarged, shrinks back to the same pixels.
            mask = new_ids[0] * (resize_smoothly(expected["given"][new_ids[0] - 1], frame.shape[:2]) >= 0.5)
        labels = tracker.track(frame, None if mask is None else mask * np.isin(mask, new_ids))
        results = tracker._video.segmentations
        for index, logits in enumerate(expected["logits"][time]):
            if index + 1 in results:
                assert_allclose(results[index + 1].logits[0, ::4, ::4], logits, 0, TOLERANCES["logits"])
                assert_allclose(results[index + 1].score[0], expected["score"][time, index], 0, TOLERANCES["score"])
            else:
                assert (logits == ABSENT_LOGIT).all()
        if mask is None:  # The original writes a given mask blurred.
            assert (labels == expected_labels).mean() >= 0.9999
