"""Data parallelism: the state is replicated and the batch is split."""

import gc
import math
from collections.abc import Callable, Hashable
from functools import partial

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxtrain.engine.step.state import Plan, TrainState
from jaxtrain.engine.step.train_step import Metrics, train_step
from jaxtrain.engine.sweep import with_swept_inputs
from jaxtrain.engine.task import Batch
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.trees import Tree

AXIS = "data"
# XLA's default scheduler starts work early and holds its results, which takes more memory.
_CPU_COMPILER_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_PHASE_LOOKAHEAD_STEPS = 1000  # A phase that does not come back within this many steps is taken to be over.
Step = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


def all_devices() -> Mesh:
    """Returns a mesh of all devices, ordered by process so that each process's share of a batch is contiguous."""
    return Mesh(sorted(jax.devices(), key=lambda device: device.process_index), (AXIS,))


def replicate(tree: Tree, mesh: Mesh) -> Tree:
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P()), tree)


def on_one_device(tree: Tree) -> Tree:
    """Returns this process's first copy of replicated arrays, so that work on them is not repeated on every device."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


def require_divisible(batch_size: int, accumulate: int, mesh: Mesh) -> None:
    parts = mesh.size * accumulate
    if batch_size % parts:
        raise UsageError(
            f"batch_size={batch_size} does not divide among {mesh.size} device(s) times accumulate={accumulate}. "
            f"Use a multiple of {parts}, such as --config.batch_size={math.ceil(batch_size / parts) * parts}."
        )


def _compile_with_shard_map(step: Step, mesh: Mesh) -> Step:
    options = _CPU_COMPILER_OPTIONS if mesh.devices.flat[0].platform == "cpu" else None

    def compile_step(function: Callable) -> Callable:
        # With check_vma on, differentiation sums gradients over the devices itself, and pmean silently keeps that sum.
        mapped = jax.shard_map(function, mesh=mesh, in_specs=(P(), P(AXIS), P()), out_specs=P(), check_vma=False)
        return jax.jit(mapped, donate_argnums=0, compiler_options=options)

    return with_swept_inputs(step, compile_step, partial(replicate, mesh=mesh))


def _compile_with_pmap(step: Step, mesh: Mesh) -> Step:
    compiled = jax.pmap(step, AXIS, in_axes=(None, 0), out_axes=None, devices=list(mesh.devices), donate_argnums=0)
    local_device_count = len(mesh.local_devices)

    def parallel_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return compiled(state, jax.tree.map(lambda x: x.reshape(local_device_count, -1, *x.shape[1:]), batch))

    return parallel_step


_COMPILERS = {"shard_map": _compile_with_shard_map, "pmap": _compile_with_pmap}


class ParallelSteps:
    """`train_step` on all devices, compiled once for each phase."""

    def __init__(self, plan: Plan, mesh: Mesh, parallel: str, phase_at: Callable[[int], Hashable]):
        require_choice("parallel", parallel, _COMPILERS)
        self._plan = plan
        self._compile = partial(_COMPILERS[parallel], mesh=mesh)
        self._phase_at = phase_at
        self._batch_sharding = NamedSharding(mesh, P(AXIS)) if parallel == "shard_map" else None
        self._compiled: dict[Hashable, Step] = {}

    def place(self, batch: Batch) -> Batch:
        """Starts to move this process's share of a batch to its devices. `pmap` moves its arguments itself."""
        return jax.make_array_from_process_local_data(self._batch_sharding, batch) if self._batch_sharding else batch

    def __call__(self, step: int) -> Step:
        """Returns the function to run after `step` steps. It takes a `place`d batch, and donates the state."""
        phase = self._phase_at(step)
        if phase not in self._compiled:
            self._forget_past_phases(step)
            self._compiled[phase] = self._compile(partial(train_step, self._plan, phase=phase, axis=AXIS))
        return self._compiled[phase]

    def _forget_past_phases(self, step: int) -> None:
        """Frees the programs of phases that are over. A large one holds half a gigabyte on a CPU."""
        if self._compiled:
            upcoming = set(map(self._phase_at, range(step, step + _PHASE_LOOKAHEAD_STEPS)))
            self._compiled = {phase: compiled for phase, compiled in self._compiled.items() if phase in upcoming}
            gc.collect()
