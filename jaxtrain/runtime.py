"""Process-wide tuning of the memory allocator, the garbage collector and the XLA compiler."""

import ctypes
import gc
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# The numbers of `mallopt`'s options, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '([\w.<>-]+)'")
is_command_line = False  # Whether the process is jaxtrain's own, and not a user's script or notebook.


def configure() -> None:
    """Tunes the allocator and switches on JAX's compilation cache. Call it before importing JAX."""
    if _GLIBC and not _may_use_accelerator():  # With one arena, the threads that feed a GPU would queue for its lock.
        # Keep freed memory: otherwise XLA's large temporaries are mapped and page-faulted afresh in every step.
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            _GLIBC.mallopt(option, value)
    gc.set_threshold(2000, 10, 1000)  # Full collections would take a sixth of the time of imports and tracing.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxtrain" / "xla"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    _replace_damaged_cache_entries()


def _may_use_accelerator() -> bool:
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms != "cpu"
    return any(map(find_spec, ("jax_plugins", "libtpu")))


def _replace_damaged_cache_entries() -> None:
    """JAX warns of an entry that it cannot read, as after a kill during its writing, but never overwrites one.

    The warning names only the program, so all entries of that name go. JAX then stores what it compiles.
    """
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any, **options: Any) -> None:
        if program := _UNREADABLE_ENTRY.match(str(message)):
            for entry in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{program[1]}-*-cache"):
                with suppress(OSError):
                    entry.unlink()
        show(message, *details, **options)

    warnings.showwarning = delete_or_show


def processes_on_host() -> int:
    """Returns how many of the job's processes the launcher has started on this host."""
    if count := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(count)
    # SLURM lists each node's count, with runs written as COUNT(xNODES).
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", 0))] if counts else 1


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
