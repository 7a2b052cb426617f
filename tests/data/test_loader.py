from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.loader import Loader, entry_name
from tests.toy import Points


def examples(count, seed=0, size=1, first_step=0, threads=1, workers=0, **share):
    taken = [
        x.arrays
        for x in islice(Loader(Points, seed, size, threads, workers).batches(first_step, **share), count // size)
    ]
    return {key: np.concatenate([batch[key] for batch in taken]) for key in taken[0]}


@given(size=st.sampled_from([1, 2, 3, 4, 12]), first_step=st.integers(0, 4), threads=st.integers(1, 3))
def test_an_example_depends_only_on_the_seed_and_its_number(size, first_step, threads):
    expected = {key: value[first_step * size :][:12] for key, value in examples(60).items()}
    np.testing.assert_equal(examples(12, 0, size, first_step, threads), expected)


@given(parts=st.sampled_from([2, 3, 6]), first_step=st.integers(0, 4))
def test_processes_read_only_their_slices_of_a_batch(parts, first_step):
    slices = [examples(6, 0, 6, first_step, part=part, parts=parts)["y"] for part in range(parts)]
    assert {len(part) for part in slices} == {6 // parts}
    np.testing.assert_array_equal(np.concatenate(slices), examples(6, 0, 6, first_step)["y"])


def test_worker_processes_give_the_same_examples():
    np.testing.assert_equal(examples(12, 0, 3, 2, workers=2), examples(12, 0, 3, 2))


def test_each_epoch_is_a_new_shuffle_with_new_augmentation():
    seen = examples(20)
    first, second = seen["entry"].reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert len(np.unique(np.concatenate([seen["y"], examples(20, seed=1)["y"]]))) == 40


def test_a_sources_own_attributes_mean_nothing_to_the_loader():
    class Table(Points):
        steps, rows, by_size, name = 5, [[1.0]], True, "mine"

        def at(self, index):
            return self.rows[index]

    np.testing.assert_equal(*(next(Loader(source, 0, 4).batches()).arrays for source in (Table, Points)))
    assert entry_name(Table(), 3) == "entry 3"
