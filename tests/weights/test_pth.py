import os

import numpy as np
import pytest

from jaxtrain.errors import UsageError
from jaxtrain.weights.files import read_tensors

torch = pytest.importorskip("torch", reason="needs the `torch` extra")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("key", ["state_dict", "model", None])
def test_the_originals_files_load(tmp_path, key, zipped):
    tensors = {"module.conv.weight": torch.nn.Parameter(torch.ones(2, 3).half())}
    saved = {key: tensors, "optimizer": {"lr": np.float64(1e-4), "step": np.int64(3)}} if key else tensors
    torch.save(saved, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    np.testing.assert_equal(read_tensors(tmp_path / "a.pth"), {"conv.weight": np.ones((2, 3))})


def test_a_file_that_carries_code_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "extra": MakesFolder()}, tmp_path / "a.pth")
    with pytest.raises(UsageError, match=r"a.pth is refused"):
        read_tensors(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 100])
def test_a_truncated_file_is_named(tmp_path, length):
    torch.save({"weight": torch.ones(99)}, tmp_path / "a.pth")
    os.truncate(tmp_path / "a.pth", length)
    with pytest.raises(UsageError, match=r"a.pth"):
        read_tensors(tmp_path / "a.pth")
