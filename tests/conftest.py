import os

from jaxtrain import runtime

# Before JAX is imported. Subprocesses inherit all of it.
runtime.configure()
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # A GPU's default, TF32, is too coarse.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true"}

from hypothesis import settings  # noqa: E402

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
