import numpy as np
import pytest

from jaxtrain.data.ragged import padded, position_ids
from jaxtrain.trees import leaves_under, with_leaves


@pytest.mark.parametrize(
    ("at_start", "expected"),
    [
        (False, [[[1, 2], [3, 9]], [[4, 9], [9, 9]], [[9, 9], [9, 9]]]),
        (True, [[[1, 2], [9, 3]], [[9, 9], [9, 4]], [[9, 9], [9, 9]]]),
    ],
)
def test_every_axis_is_padded(at_start, expected):
    assert padded([[[1, 2], [3]], [np.array([4])], []], 9, at_start).tolist() == expected


def test_positions_skip_the_padding():
    assert position_ids(np.array([[0, 1, 1, 0, 1]])).tolist() == [[0, 0, 1, 0, 2]]


def test_a_module_is_read_and_written_by_its_path():
    tree = {"net": {"layer1.0": {"w": 1}, "layer10": {"w": 2}}}
    assert leaves_under(tree, "net.layer1") == {"net.layer1.0.w": 1}
    assert with_leaves(tree, {"net.layer1.0.w": 5}) == {"net": {"layer1.0": {"w": 5}, "layer10": {"w": 2}}}
