import pytest

import jaxtrain
from tests import toy


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The folder and the final state of an undisturbed run of the toy recipe."""
    workdir = tmp_path_factory.mktemp("whole")
    return workdir, jaxtrain.train(toy.config(), workdir)
