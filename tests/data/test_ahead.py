import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.ahead import prefetch


@given(st.lists(st.none() | st.integers()))
def test_the_items_stay_the_same(items):
    assert list(prefetch(prefetch(items))) == items


def test_an_error_arrives_after_the_items_before_it():
    results = prefetch(1 / x for x in (1, 2, 0))
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)
