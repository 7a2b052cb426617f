import numpy as np
import pytest

from jaxtrain.recipes.vos.inference import input_size
from jaxtrain.recipes.vos.task import make_model
from jaxtrain.recipes.vos.tracker import Tracker
from tests.recipes.vos.original import original_config, original_variables
from tests.support import reference

CASES = ["resize", "many_objects", "late_object_aot", "late_object_deaot", "late_second_group", "flip_multiscale"]


@pytest.mark.parametrize("case", CASES)
def test_whole_videos_match_the_originals_evaluator(case):
    expected = reference(f"vos/protocol_{case}.npz")
    name, augmented = str(expected["model"]), {"test.flip": True, "test.scales": [1.0, 1.3]}
    config = original_config(
        name, {"test.memory_gap": int(expected["long_gap"]), **(augmented if "flip" in case else {})}
    )
    tracker = Tracker(make_model(config), original_variables(name), config.test)
    given = dict(zip(expected["given_at"], expected["given"], strict=True))

    found = []
    for time, frame in enumerate(expected["frames"]):
        found.append(tracker.track(frame, given.get(time)))
        if time:
            wanted = np.moveaxis(expected["probs"][time - 1], -1, 0)
            probabilities = np.asarray(tracker.probabilities)[: len(wanted), ::4, ::4]
            padded = np.pad(probabilities, ((0, len(wanted) - len(probabilities)), (0, 0), (0, 0)))
            np.testing.assert_allclose(padded, wanted, atol=2e-4 if time == 1 else 3e-2, rtol=0)
    same = np.array(found) == expected["labels"]
    assert same[expected["margin"] >= 13].all()
    assert same.mean() >= 0.995


@pytest.mark.parametrize("case", reference("vos/schedules.json")["resize"])
def test_input_sizes(case):
    size = input_size(case["size"], case["align_corners"], case["scale"], case["max_long_edge"], case["max_short_edge"])
    assert list(size) == case["input_size"]
