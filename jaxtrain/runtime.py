"""Process-wide settings that the command line applies before any computation."""

import ctypes
import gc
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure() -> None:
    """Tunes the allocator and switches on JAX's compilation cache. Call it before importing JAX."""
    if _GLIBC:
        # Keep freed memory: otherwise XLA's large temporaries are mapped and page-faulted afresh in every step.
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            _GLIBC.mallopt(option, value)
    gc.set_threshold(2000, 10, 1000)  # Full collections would take a sixth of the time of imports and tracing.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxtrain" / "xla"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def heap_end() -> int:
    """An address that rises when the heap grows, or 0 without glibc."""
    return ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_ssize_t)(("sbrk", _GLIBC))(0) if _GLIBC else 0


def release_free_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def releasing_compiler_memory() -> Iterator[None]:
    """Gives freed memory back around each compilation: its small blocks and a step's large one share no space."""
    from jax import monitoring

    def release(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith(("/jaxpr_to_mlir_module_duration", "/backend_compile_duration")):
            release_free_memory()

    monitoring.register_event_duration_secs_listener(release)
    try:
        yield
    finally:
        monitoring.unregister_event_duration_listener(release)


def run_once(function: Callable, *arguments: Any) -> Any:
    """Compiles a function that runs a single time, as cheaply as possible, and frees its program afterwards."""
    import jax

    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        options = {"xla_backend_optimization_level": 0}
        options |= {"xla_cpu_use_fusion_emitters": False} if version("jaxlib").startswith("0.10.") else {}
    result = jax.block_until_ready(jax.jit(lambda *x: function(*x), compiler_options=options)(*arguments))
    gc.collect()
    return result
