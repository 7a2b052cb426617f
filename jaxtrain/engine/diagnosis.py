"""Finding out where a skipped step stopped being finite."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from jaxtrain.data.loader import Loaded, Source, entry_name
from jaxtrain.engine.step.gradients import scaled_gradient
from jaxtrain.engine.step.state import Plan, TrainState, trained_parameters
from jaxtrain.engine.step.train_step import make_context
from jaxtrain.engine.task import Params
from jaxtrain.errors import some
from jaxtrain.reports import plots
from jaxtrain.trees import named_leaves

_STAGES = ("inputs", "variables", "module outputs", "loss values", "gradients")


def _non_finite(tree: Any) -> list[str]:
    return [name for name, leaf in named_leaves(tree).items() if not np.isfinite(np.asarray(leaf, float)).all()]


class _ModuleWatch:
    """Learns which Flax modules return something that is not finite."""

    def __init__(self) -> None:
        self._order: list[str] = []
        self._failed: set[int] = set()

    def __call__(self, method: Callable, args: tuple, kwargs: dict, context: nn.module.InterceptorContext) -> Any:
        result = method(*args, **kwargs)
        if arrays := [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array) and x.dtype.kind in "fV"]:
            number = len(self._order)
            self._order.append(".".join(context.module.path) or context.method_name)
            finite = jnp.stack([jnp.isfinite(x).all() for x in arrays]).all()
            jax.debug.callback(lambda finite: self._failed.update([] if np.all(finite) else [number]), finite)
        return result

    def failed(self) -> list[str]:
        """In the order in which the network calls them."""
        jax.effects_barrier()
        return [self._order[number] for number in sorted(self._failed)]


def diagnose(
    plan: Plan, name: str, state: TrainState, phase: Hashable, loaded: Loaded, source: Source, part_size: int
) -> dict[str, Any]:
    """Repeats an objective's step on one device, `part_size` examples at a time, and returns JSON values."""
    objective, batch, watch = plan.objectives[name], loaded.arrays, _ModuleWatch()
    gradient = jax.jit(scaled_gradient(objective.loss, state.objectives[name].loss_scale.value))
    context, params = make_context(plan, state, batch, phase, None), trained_parameters(objective, state.variables)
    found: dict[str, list[str]] = {stage: [] for stage in _STAGES}
    suspects, sizes = list[int](), dict[str, dict]()
    for first in range(0, len(loaded.entries), part_size):
        by_row = batch, context.keys, context.carry
        part, keys, carry = jax.tree.map(lambda x, first=first: x[first : first + part_size], by_row)
        with nn.intercept_methods(watch):
            gradients, loss = gradient(params, state.variables, part, replace(context, keys=keys, carry=carry))
        values = {key: x.total for key, x in loss.metrics.items() if isinstance(x, Average)} | {"loss": loss.value}
        if _non_finite((gradients, loss.value)):
            suspects += range(first, first + part_size)
            found["loss values"] += _non_finite(values)
            found["gradients"] += _non_finite(gradients)
            sizes = sizes or gradient_sizes(gradients)
    found |= {"inputs": _non_finite(batch), "variables": _non_finite(state.variables), "module outputs": watch.failed()}

    everyone = range(len(loaded.entries))
    spoiled = [i for i in everyone if _non_finite(jax.tree.map(lambda x, i=i: x[i], batch))]
    return {
        "step": int(state.step) + 1,
        "objective": name,
        "examples": [entry_name(source, loaded.entries[i]) for i in spoiled or suspects or everyone],
        "non_finite": {stage: list(dict.fromkeys(names)) for stage, names in found.items() if names},
        "loss_scale": float(state.objectives[name].loss_scale.value),
        "gradients": sizes,
        "batch": ranges(batch),
    }


def ranges(tree: Any) -> dict[str, dict[str, float]]:
    return {
        name: {statistic.__name__: float(statistic(x)) for statistic in (np.min, np.mean, np.max)}
        for name, x in jax.device_get(named_leaves(tree)).items()
    }


def gradient_sizes(gradients: Params) -> dict[str, dict[str, float]]:
    return {
        name: {"norm": float(np.linalg.norm(x)), "mean": float(np.abs(x).mean()), "max": float(np.abs(x).max())}
        for name, x in jax.device_get(gradients).items()
    }


def gradient_flow(sizes: dict[str, dict[str, float]]) -> np.ndarray:
    """A picture of `gradient_sizes`, without the biases."""
    shown = {name: size for name, size in sizes.items() if not name.endswith("bias")}
    return plots.paired_bars(list(shown), {f"{x} |gradient|": [y[x] for y in shown.values()] for x in ("mean", "max")})


def describe_diagnosis(diagnosis: dict[str, Any]) -> str:
    lines = [f"At step {diagnosis['step']}, on the examples {some(diagnosis['examples'], 8)}, these were not finite:"]
    lines += [f"  {stage}: {some(names)}" for stage, names in diagnosis["non_finite"].items()]
    return "\n".join(lines if diagnosis["non_finite"] else [*lines, "  the norm of the gradient, which overflows"])
