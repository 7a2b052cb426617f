from contextlib import closing

import pytest

from jaxtrain.cli import main
from tests.cluster import job
from tests.cluster.hosts import Network


@pytest.fixture
def network(tmp_path):
    with closing(Network(tmp_path, 2)) as network:
        yield network


@pytest.fixture
def gates(tmp_path, monkeypatch):
    (folder := tmp_path / "gates").mkdir()
    monkeypatch.setenv("GATES", str(folder))
    return folder


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """The job's run folder when one process trains it undisturbed."""
    workdir = tmp_path_factory.mktemp("alone")
    assert main([*job.FLAGS, f"--workdir={workdir}"]) == 0
    return workdir
