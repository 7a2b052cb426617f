"""SAM 2.1's memory and its tracker, with a very small random network."""

import re
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain import Tracker, UsageError, load_config
from jaxtrain.recipes.vos.sam2.memory import ObjectMemory, Remembered
from jaxtrain.recipes.vos.sam2.model import ARCHITECTURES, Sam2
from jaxtrain.recipes.vos.sam2.segmenter import fill_holes
from tests.recipes.vos.sam2.original import shapes_of
from tests.support import tame_noise

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 24, 40, 3), np.uint8)


@cache
def variables():
    noisy = tame_noise(shapes_of(Sam2(ARCHITECTURES["micro"])))
    noisy = jax.tree.map_with_path(lambda path, x: x + (path[-1].key == "scale"), noisy)
    noisy["params"]["mask_decoder"]["pred_obj_score_head"]["proj_out"]["bias"] += 100  # Every object is present.
    return noisy


def make_tracker(**settings):
    overrides = {"precision": "fp32"} | {f"test.{key}": value for key, value in settings.items()}
    return Tracker(load_config("vos:sam2_smoke", overrides), variables())


@given(st.sets(st.integers(1, 59), max_size=10), st.integers(2, 4))
def test_the_memory_reads_the_published_frames_and_keeps_no_others(corrected, max_prompted):
    memory, prompted = ObjectMemory(max_prompted, reach=16), {0, *corrected}
    for time in range(60):
        memory.add(time, Remembered(time, time, [1]), time in prompted)
        assert len(memory.tracked) <= 16
        assert len(memory.prompted) <= max_prompted
    read, nearest = memory.read(60), {0, *sorted(corrected)[1 - max_prompted :]}
    assert set(np.array(read.entries)[read.entry_valid]) == nearest | set(range(54, 60))
    assert set(np.array(read.pointers)[read.pointer_valid]) == nearest | set(range(45, 60))
    for time, distance in zip(read.entries, read.entry_distances[read.entry_valid], strict=False):
        assert distance == (0 if time in nearest else 60 - time)


def test_frames_without_the_object_never_displace_those_that_show_it():
    memory = ObjectMemory(max_prompted=3, reach=16)
    for time in range(30):
        memory.add(time, Remembered(time, time, [1 if time in (0, 5) else -1]), is_prompted=True)
    assert sorted(memory.prompted) == [0, 5, 29]


def test_nothing_recompiles_as_the_memory_fills_or_objects_appear(caplog):
    tracker = make_tracker()
    for time, frame in enumerate(FRAMES):
        with jax.log_compiles(time > 1):  # Only the first correction needs more, for its dense prompt.
            tracker.track(frame, points={1 + time // 20: [(5, 5)]} if time % 10 == 0 else {})
    compiled = [record.getMessage() for record in caplog.records if "XLA compilation" in record.getMessage()]
    assert [message for message in compiled if not re.search("dense_prompt|add", message)] == []
    assert compiled


def logits_of(tracker, prompts):
    for time, frame in enumerate(FRAMES[:10]):
        tracker.track(frame, points=prompts.get(time, {}))
    return dict(zip(tracker.ids, np.asarray(tracker.probabilities)[1:], strict=True))


def test_an_object_is_not_affected_by_the_others_in_its_batch():
    prompts = {0: {1: [(5, 5)], 2: [(30, 9)]}, 4: {3: [(20, 20)]}, 6: {1: [(8, 8)]}}
    together = logits_of(make_tracker(object_batch=8), prompts)
    for label in (1, 2, 3):
        own_prompts = {time: {label: points[label]} for time, points in prompts.items() if label in points}
        np.testing.assert_allclose(logits_of(make_tracker(), own_prompts)[label], together[label], atol=1e-4)
    assert abs(together[1] - together[2]).max() > 1e-3


def test_a_given_mask_is_returned_as_it_is_and_an_absent_object_is_gone():
    tracker, mask = make_tracker(), np.zeros((24, 40), np.uint8)
    mask[3:9, 4:17], mask[12, 30] = 7, 9
    np.testing.assert_array_equal(tracker.track(FRAMES[0], mask), mask)
    assert not tracker.track(FRAMES[1], absent=[7, 9]).any()


def test_a_refused_prompt_leaves_the_tracker_as_it_was():
    tracker = make_tracker()
    with pytest.raises(UsageError, match="outside the frame"):
        tracker.track(FRAMES[0], points={1: [(5, 5)], 2: [(5, 24)]})
    assert tracker.ids == []


def test_holes_of_up_to_eight_cells_are_filled():
    logits = np.full((12, 12), 3, np.float32)
    logits[1:3, 1:5] = logits[6:8, 6:10] = logits[8, 10] = -2  # The second hole has a ninth cell at its corner.
    expected = logits.copy()
    expected[1:3, 1:5] = 0.1
    np.testing.assert_array_equal(fill_holes(logits), expected)
