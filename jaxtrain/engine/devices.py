"""Data parallelism: the state is replicated and the batch is split."""

from collections.abc import Callable, Hashable
from functools import cache, partial

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxtrain.engine.state import Plan, TrainState
from jaxtrain.engine.step import Metrics, train_step
from jaxtrain.engine.task import Batch
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.trees import Tree

AXIS = "data"
_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}  # The default starts work early.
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


def parallel_steps(plan: Plan, mesh: Mesh, parallel: str) -> Callable[[Hashable], Step]:
    """For each phase, `train_step` on all devices. It takes this process's share of a batch and consumes the state."""
    require_choice("parallel", parallel, _MAPPINGS)
    return cache(lambda phase: _MAPPINGS[parallel](partial(train_step, plan, phase=phase, axis=AXIS), mesh))
