"""Process-wide tuning of the memory allocator, the garbage collector and the XLA compiler."""

import ctypes
import gc
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

# The numbers of `mallopt`'s options, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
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
    """Returns the address of the end of the heap, which rises when the heap grows, or 0 without glibc."""
    if not _GLIBC:
        return 0
    sbrk = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_ssize_t)(("sbrk", _GLIBC))
    return sbrk(0)


def release_free_memory() -> None:
    """Hands the heap's free pages back to the operating system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def releasing_compiler_memory() -> Iterator[None]:
    """Releases free memory before and after each compilation.

    The compiler's many small blocks and a step's one large block cannot reuse each other's space.
    """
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
    """Compiles a function as cheaply as possible, runs it a single time, and frees the compiled program."""
    import jax

    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        options["xla_backend_optimization_level"] = 0
        if version("jaxlib").startswith("0.10."):
            options["xla_cpu_use_fusion_emitters"] = False
    # JAX caches a program for as long as its function lives, so the function is wrapped in a short-lived one.
    compiled = jax.jit(lambda *inputs: function(*inputs), compiler_options=options)
    result = jax.block_until_ready(compiled(*arguments))
    del compiled
    gc.collect()
    return result
