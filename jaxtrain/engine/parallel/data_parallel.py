"""Data parallelism: the state is replicated and the batch is split."""

import gc
from collections.abc import Callable, Hashable
from functools import partial

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxtrain.engine.step.state import Plan, TrainState
from jaxtrain.engine.step.train_step import Metrics, train_step
from jaxtrain.engine.task import Batch
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.trees import Tree

AXIS = "data"
_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}  # The default starts work early.
_LONGEST_PERIOD = 1000  # A phase that does not come back within so many steps is taken to be over.
Step = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


def all_devices() -> Mesh:
    """Process by process, so that each one's share of a batch is one slice."""
    return Mesh(sorted(jax.devices(), key=lambda device: device.process_index), (AXIS,))


def replicate(tree: Tree, mesh: Mesh) -> Tree:
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P()), tree)


def on_one_device(tree: Tree) -> Tree:
    """This process's first copy of replicated arrays, so that work on them is not repeated on every device."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


def require_divisible(batch_size: int, accumulate: int, mesh: Mesh) -> None:
    parts = mesh.size * accumulate
    if batch_size % parts:
        raise UsageError(
            f"batch_size={batch_size} does not divide among {mesh.size} device(s) times accumulate={accumulate}. "
            f"Use a multiple of {parts}, such as --config.batch_size={-(-batch_size // parts) * parts}."
        )


def _shard_mapped(step: Step, mesh: Mesh) -> Step:
    # With check_vma on, differentiation sums gradients over the devices itself, and pmean silently keeps that sum.
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(AXIS)), out_specs=P(), check_vma=False)
    options = _CPU_OPTIONS if mesh.devices.flat[0].platform == "cpu" else None
    compiled = jax.jit(mapped, donate_argnums=0, compiler_options=options)
    return lambda state, batch: compiled(
        state, jax.make_array_from_process_local_data(NamedSharding(mesh, P(AXIS)), batch)
    )


def _pmapped(step: Step, mesh: Mesh) -> Step:
    compiled = jax.pmap(step, AXIS, in_axes=(None, 0), out_axes=None, devices=list(mesh.devices), donate_argnums=0)
    local = len(mesh.local_devices)
    return lambda state, batch: compiled(state, jax.tree.map(lambda x: x.reshape(local, -1, *x.shape[1:]), batch))


_MAPPINGS = {"shard_map": _shard_mapped, "pmap": _pmapped}


class ParallelSteps:
    """`train_step` on all devices, compiled once for each phase."""

    def __init__(self, plan: Plan, mesh: Mesh, parallel: str, phase_at: Callable[[int], Hashable]):
        require_choice("parallel", parallel, _MAPPINGS)
        self._plan, self._map, self._phase_at = plan, partial(_MAPPINGS[parallel], mesh=mesh), phase_at
        self._compiled: dict[Hashable, Step] = {}

    def __call__(self, step: int) -> Step:
        """What follows `step` finished steps. It takes this process's share of a batch and consumes the state."""
        phase = self._phase_at(step)
        if phase not in self._compiled:
            self._forget_past_phases(step)
            self._compiled[phase] = self._map(partial(train_step, self._plan, phase=phase, axis=AXIS))
        return self._compiled[phase]

    def _forget_past_phases(self, step: int) -> None:
        """A large program holds half a gigabyte on a CPU."""
        if self._compiled:
            coming = set(map(self._phase_at, range(step, step + _LONGEST_PERIOD)))
            self._compiled = {phase: compiled for phase, compiled in self._compiled.items() if phase in coming}
            gc.collect()
