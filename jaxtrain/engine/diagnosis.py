"""Finding where the NaN or infinity in a skipped step came from, and statistics of batches and gradients."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from jaxtrain.data.loader import HostBatch, Source, entry_name
from jaxtrain.engine.step.gradients import scaled_gradient
from jaxtrain.engine.step.state import Plan, TrainState, trained_parameters
from jaxtrain.engine.step.train_step import make_context
from jaxtrain.engine.task import Params
from jaxtrain.errors import join_first_few
from jaxtrain.reports import plots
from jaxtrain.trees import named_leaves


def _non_finite_leaves(tree: Any) -> list[str]:
    return [name for name, leaf in named_leaves(tree).items() if not np.isfinite(np.asarray(leaf, float)).all()]


def _take_rows(tree: Any, rows: int | slice) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.dtype.kind in "fV"  # NumPy gives bfloat16 the kind V.


class _ModuleWatcher:
    """A Flax interceptor that records which modules return values that are not finite."""

    def __init__(self) -> None:
        self._module_names: list[str] = []
        self._failed_calls: set[int] = set()

    def __call__(self, method: Callable, args: tuple, kwargs: dict, context: nn.module.InterceptorContext) -> Any:
        result = method(*args, **kwargs)
        if outputs := list(filter(_is_float_array, jax.tree.leaves(result))):
            call = len(self._module_names)
            self._module_names.append(".".join(context.module.path) or context.method_name)
            finite = jnp.stack([jnp.isfinite(output).all() for output in outputs]).all()
            jax.debug.callback(partial(self._record, call), finite)
        return result

    def _record(self, call: int, finite: np.ndarray) -> None:
        if not np.all(finite):
            self._failed_calls.add(call)

    def failed_modules(self) -> list[str]:
        """Returns the names of the modules with non-finite outputs, in the order in which they returned."""
        jax.effects_barrier()
        return [self._module_names[call] for call in sorted(self._failed_calls)]


def diagnose(
    plan: Plan, name: str, state: TrainState, phase: Hashable, loaded: HostBatch, source: Source, part_size: int
) -> dict[str, Any]:
    """Repeats the step of the objective `name` on one device, `part_size` examples at a time.

    Returns:
      The content of `diagnosis.json`: the examples to suspect, and what was not finite at each stage of the step.
    """
    objective = plan.objectives[name]
    batch = loaded.arrays
    all_rows = range(len(loaded.entries))
    loss_scale = state.objectives[name].loss_scale.value
    gradient = jax.jit(scaled_gradient(objective.loss, loss_scale))
    context = make_context(plan, state, batch, phase, None)
    params = trained_parameters(objective, state.variables)

    watcher = _ModuleWatcher()
    rows_of_failed_parts: list[int] = []
    bad_losses: list[str] = []
    bad_gradients: list[str] = []
    first_failed_statistics: dict[str, dict[str, float]] = {}
    for first_row in all_rows[::part_size]:
        part, keys, carry = _take_rows((batch, context.keys, context.carry), slice(first_row, first_row + part_size))
        with nn.intercept_methods(watcher):
            gradients, loss = gradient(params, state.variables, part, replace(context, keys=keys, carry=carry))
        if _non_finite_leaves((gradients, loss.value)):
            totals = {key: metric.total for key, metric in loss.metrics.items() if isinstance(metric, Average)}
            rows_of_failed_parts += range(first_row, first_row + part_size)
            bad_losses += _non_finite_leaves(totals | {"loss": loss.value})
            bad_gradients += _non_finite_leaves(gradients)
            first_failed_statistics = first_failed_statistics or gradient_statistics(gradients)

    non_finite_by_stage = {
        "inputs": _non_finite_leaves(batch),
        "variables": _non_finite_leaves(state.variables),
        "module outputs": watcher.failed_modules(),
        "loss values": bad_losses,
        "gradients": bad_gradients,
    }
    rows_with_bad_inputs = [row for row in all_rows if _non_finite_leaves(_take_rows(batch, row))]
    suspect_rows = rows_with_bad_inputs or rows_of_failed_parts or all_rows
    return {
        "step": int(state.step) + 1,
        "objective": name,
        "examples": [entry_name(source, loaded.entries[row]) for row in suspect_rows],
        "non_finite": {stage: list(dict.fromkeys(names)) for stage, names in non_finite_by_stage.items() if names},
        "loss_scale": float(loss_scale),
        "gradients": first_failed_statistics,
        "batch": value_ranges(batch),
    }


def value_ranges(tree: Any) -> dict[str, dict[str, float]]:
    """Returns the minimum, mean and maximum of each leaf."""
    return {
        name: {"min": float(np.min(leaf)), "mean": float(np.mean(leaf)), "max": float(np.max(leaf))}
        for name, leaf in jax.device_get(named_leaves(tree)).items()
    }


def gradient_statistics(gradients: Params) -> dict[str, dict[str, float]]:
    """Returns the L2 norm of each parameter's gradient, and the mean and maximum of its absolute values."""
    return {
        name: {"norm": float(np.linalg.norm(g)), "mean": float(np.abs(g).mean()), "max": float(np.abs(g).max())}
        for name, g in jax.device_get(gradients).items()
    }


def plot_gradient_flow(statistics: dict[str, dict[str, float]]) -> np.ndarray:
    """Draws a bar chart of `gradient_statistics`, without the biases."""
    names = [name for name in statistics if not name.endswith("bias")]
    series = {f"{kind} |gradient|": [statistics[name][kind] for name in names] for kind in ("mean", "max")}
    return plots.paired_bars(names, series)


def describe_diagnosis(diagnosis: dict[str, Any]) -> str:
    """Summarises the result of `diagnose` for an error message."""
    examples = join_first_few(diagnosis["examples"], 8)
    heading = f"At step {diagnosis['step']}, on the examples {examples}, these were not finite:"
    findings = [f"  {stage}: {join_first_few(names)}" for stage, names in diagnosis["non_finite"].items()]
    if not findings:
        findings = ["  the norm of the gradient, which overflows"]
    return "\n".join([heading, *findings])
