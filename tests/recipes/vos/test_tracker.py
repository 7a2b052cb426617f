import numpy as np
import pytest

from jaxtrain.recipes.vos.aot.bank import MemoryBank
from jaxtrain.recipes.vos.aot.inference import input_size
from jaxtrain.recipes.vos.aot.memory import Entry
from jaxtrain.recipes.vos.tracker import Tracker
from tests.recipes.vos.original import original_config, original_variables
from tests.support import reference

CASES = ["resize", "many_objects", "late_object_aot", "late_object_deaot", "late_second_group", "flip_multiscale"]


@pytest.mark.optimised
@pytest.mark.parametrize("case", CASES)
def test_whole_videos_match_the_originals_evaluator(case):
    expected = reference(f"vos/protocol_{case}.npz")
    name, augmented = str(expected["model"]), {"test.flip": True, "test.scales": [1.0, 1.3]}
    config = original_config(
        name, {"test.memory_gap": int(expected["long_gap"]), **(augmented if "flip" in case else {})}
    )
    tracker = Tracker(config, original_variables(name), benchmark=True)
    given = dict(zip(expected["given_at"], expected["given"], strict=True))

    actual = []
    for time, frame in enumerate(expected["frames"]):
        actual.append(tracker.track(frame, given.get(time)))
        if time:
            wanted = np.moveaxis(expected["probs"][time - 1], -1, 0)
            probabilities = np.asarray(tracker.probabilities)[: len(wanted), ::4, ::4]
            padded = np.pad(probabilities, ((0, len(wanted) - len(probabilities)), (0, 0), (0, 0)))
            np.testing.assert_allclose(padded, wanted, atol=2e-4 if time == 1 else 3e-2, rtol=0)
    same = np.array(actual) == expected["labels"]
    assert same[expected["margin"] >= 13].all()
    assert same.mean() >= 0.995


@pytest.mark.parametrize("case", reference("vos/schedules.json")["resize"])
def test_input_sizes(case):
    size = input_size(case["size"], case["align_corners"], case["scale"], case["max_long_edge"], case["max_short_edge"])
    assert list(size) == case["input_size"]


def test_a_bounded_memory_overwrites_its_oldest_prediction_and_never_a_given_frame():
    def entries(time):
        return [Entry(*np.full((2, 1, 1, 1, 1), time, np.float32))]

    def remembered():
        [memory] = bank.memories()
        return sorted(memory.long.key.ravel()[: memory.filled].tolist()), memory.short.key.item()

    bank = MemoryBank(entries(0), slots=3, limit=3, short_term_skip=2)
    for time in range(1, 5):
        bank.add(entries(time), given=False, long_term=True)
    assert remembered() == ([0, 3, 4], 3)
    bank.add(entries(5), given=True, long_term=True)
    bank.add(entries(6), given=False, long_term=True)
    assert remembered() == ([0, 5, 6], 5)
    for time, given in ((7, True), (8, False), (9, True)):
        bank.add(entries(time), given=given, long_term=True)
    assert remembered() == ([0, 5, 7, 9], 9)
