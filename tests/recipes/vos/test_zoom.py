"""The window that follows the objects."""

import cv2
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.recipes.vos.aot import zoom
from jaxtrain.recipes.vos.family import FramePrompts
from tests.recipes.vos.colours import COLOURS, ColourTracker

SIZE = (90, 160)


def squares(*corners, side=8):
    labels = np.zeros(SIZE, np.uint8)
    for label, (top, left) in enumerate(corners, 1):
        labels[top : top + side, left : left + side] = label
    return labels


def given_as(mask, object_count):
    return FramePrompts(object_count, mask, np.unique(mask)[1:].tolist(), ())


@given(st.integers(0, 82), st.integers(0, 152), st.integers(1, 60), st.floats(1.1, 8))
def test_the_window_holds_the_objects_and_pasting_undoes_cropping(top, left, side, max_zoom):
    labels = squares((top, left), side=side)
    labels[labels > 0] = np.random.default_rng(0).integers(1, 4, np.count_nonzero(labels))
    window = zoom.next_window(labels, 1, 0.0, max_zoom)
    assert 1 / max_zoom - 1e-6 <= window.side <= 1
    np.testing.assert_array_equal(zoom.paste(zoom.crop_labels(labels, window), window), labels)


def test_a_frame_is_enlarged_as_opencv_does():
    frame = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
    expected = cv2.resize(frame.astype(np.float32), None, fx=2, fy=2, interpolation=cv2.INTER_LINEAR)[:90, 160:]
    cropped = zoom.crop_frame(frame, zoom.Window(jnp.array([0, 0.5]), jnp.float32(0.5)))
    np.testing.assert_allclose(cropped, expected, atol=0.01)


def test_an_object_is_followed_and_is_found_again_far_from_where_it_vanished():
    inner = ColourTracker(None, None)
    tracker = zoom.ZoomingTracker(inner, max_zoom=3)
    clip = [squares((10, 10 + 6 * time)) for time in range(12)] + [squares()] * 5 + [squares((80, 2))]
    for time, labels in enumerate(clip):
        found = tracker.track(COLOURS[labels], given_as(labels, 1) if time == 0 else None)
        assert (found != labels).sum() <= 4  # The corners blur.
        if time == 11:
            assert (inner.distances[1] < 100).sum() == pytest.approx(3**2 * labels.sum(), rel=0.15)
            np.testing.assert_array_equal(tracker.probabilities().argmax(0), found)


def test_an_object_that_is_given_outside_the_window_is_tracked_too():
    tracker = zoom.ZoomingTracker(ColourTracker(None, None), max_zoom=3)
    first, both = squares((5, 5)), squares((5, 5), (80, 150))
    tracker.track(COLOURS[first], given_as(first, 1))
    np.testing.assert_array_equal(tracker.track(COLOURS[both], given_as(both * (both == 2), 2)), both)
    np.testing.assert_array_equal(tracker.track(COLOURS[both], None), both)
