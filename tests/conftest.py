import gc
import os
import tempfile
from importlib.metadata import version

import pytest

import jaxtrain
from jaxtrain import runtime

# Before JAX is imported. Subprocesses inherit all of it.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
runtime.configure()
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
if version("jaxlib").startswith("0.10."):  # An unknown flag is fatal, and these come and go.
    # The tests run each program only a few times, and this more than halves its compile time.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0")
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ["XDG_DATA_HOME"] = (_data_home := tempfile.TemporaryDirectory()).name  # The list of allowed code.

pytest.register_assert_rewrite("tests.faults", "tests.support")

from hypothesis import settings  # noqa: E402

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """Every run collects garbage several times, which would go through all that JAX has cached in earlier tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The folder and the final state of an undisturbed run of the toy recipe."""
    from tests import toy  # It imports JAX, which must wait for the settings above.

    workdir = tmp_path_factory.mktemp("whole")
    return workdir, jaxtrain.train(toy.config(), workdir)
