import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.masks import object_ids
from jaxtrain.data.scenes import Scene


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_a_scene_follows_from_its_seed_and_starts_with_every_object_in_view(seed, objects):
    scene = Scene([seed], (96, 128), (objects, objects))
    frame, labels = scene.render(0)
    assert (frame.shape, frame.dtype) == ((96, 128, 3), np.uint8)
    assert object_ids(labels) == list(range(1, objects + 1))
    np.testing.assert_equal(Scene([seed], (96, 128), (objects, objects)).render(7), scene.render(7))
    assert (scene.render(3)[1] != labels).any()


def test_objects_overlap_and_look_alike():
    overlapping = alike = 0
    for seed in range(20):
        scene = Scene([seed], (96, 128), (3, 3))
        areas = [np.count_nonzero(scene.render(time)[1] == 1) for time in range(16)]
        frame, labels = scene.render(0)
        colours = np.array([frame[labels == label].mean(0) for label in (1, 2, 3)])
        overlapping += min(areas) < 0.75 * areas[0]
        alike += np.abs(np.diff(colours, axis=0)).max(1).min() < 3
    assert overlapping >= 5
    assert alike >= 10
