"""Converting between Flax variables and tensors with PyTorch's names and layouts."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.patterns import matches
from jaxtrain.trees import Tensors, named_leaves, with_leaves

log = logging.getLogger(__name__)

_TORCH_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "layer_scale": "scale",
    "mean": "running_mean",
    "var": "running_var",
}


def torch_name(name: str) -> str:
    """Returns a variable's name in PyTorch: `decoder.conv_out.weight` for `params.decoder.conv_out.kernel`."""
    _collection, *modules, leaf = name.split(".")
    return ".".join([*modules, _TORCH_LEAVES.get(leaf, leaf)])


def _torch_axes(name: str, rank: int) -> tuple[int, ...]:
    """Returns the transposition to PyTorch's layout. Kernels are (..., in, out) in Flax and (out, in, ...) there."""
    if name.endswith(".kernel") and rank > 1:
        return (rank - 1, rank - 2, *range(rank - 2))
    return tuple(range(rank))


def require_distinct_names(variables: Any) -> None:
    """Refuses two variables with one PyTorch name, which has no collection and says `weight` for kernels and scales."""
    flax_names: dict[str, str] = {}
    for name in named_leaves(variables):
        key = torch_name(name)
        if key in flax_names:
            raise UsageError(f"The variables {flax_names[key]} and {name} would both be saved as {key}. Rename one.")
        flax_names[key] = name


def to_torch(variables: Any) -> Tensors:
    """Returns copies of the variables as a flat dict with PyTorch's names and layouts."""
    require_distinct_names(variables)
    return {
        torch_name(name): np.asarray(leaf).transpose(_torch_axes(name, leaf.ndim)).copy()
        for name, leaf in named_leaves(variables).items()
    }


def from_torch(template: Any, tensors: Mapping[str, np.ndarray], origin: str, optional: Mapping[str, Any] = {}) -> Any:
    """Fills a model's variables from PyTorch tensors, and refuses tensors that are missing or of the wrong shape.

    Args:
      template: the variables, or their shapes and dtypes.
      tensors: the values, with PyTorch's names and layouts. Surplus ones are ignored.
      origin: where the tensors came from, for error messages.
      optional: tensors (globs) that may be absent, with the value that each is then filled with.
    """
    leaves = {}
    missing = []
    wrong_shapes = []
    for name, leaf in named_leaves(template).items():
        key = torch_name(name)
        axes = _torch_axes(name, leaf.ndim)
        expected_shape = tuple(leaf.shape[axis] for axis in axes)
        fill_values = [value for pattern, value in optional.items() if matches(key, [pattern])]
        if key not in tensors and fill_values:
            leaves[name] = np.full(leaf.shape, fill_values[0], leaf.dtype)
        elif key not in tensors:
            missing.append(key)
        elif tensors[key].shape != expected_shape:
            wrong_shapes.append(f"{key} is {tensors[key].shape}, not {expected_shape}")
        else:
            leaves[name] = tensors[key].transpose(np.argsort(axes)).astype(leaf.dtype, order="C")
    _refuse_if_any(origin, {"Missing tensors": missing, "Wrong shapes": wrong_shapes})
    return with_leaves(template, leaves)


def mismatched_variables(template: Any, tensors: Mapping[str, np.ndarray], patterns: Collection[str]) -> list[str]:
    """Returns the names of the variables whose tensors match the patterns, and are missing or of another size."""
    names = []
    for name, leaf in named_leaves(template).items():
        key = torch_name(name)
        if matches(key, patterns) and (key not in tensors or tensors[key].size != leaf.size):
            names.append(name)
    return names


def refuse_extra_tensors(
    template: Any, tensors: Mapping[str, np.ndarray], origin: str, allowed: Collection[str] = ()
) -> None:
    """Refuses tensors that the model has no place for, which suggest a larger model. `allowed` ones get a warning."""
    expected = {torch_name(name) for name in named_leaves(template)}
    extra = [name for name in tensors if name not in expected and not name.endswith("num_batches_tracked")]
    refused = [name for name in extra if not matches(name, allowed)]
    _refuse_if_any(origin, {"Tensors that the model does not have": refused})
    if extra:
        log.warning("The model has no use for these: %s.", ", ".join(extra))


def _refuse_if_any(origin: str, problems: Mapping[str, list[str]]) -> None:
    if details := " ".join(f"{kind}: {join_first_few(names)}." for kind, names in problems.items() if names):
        raise UsageError(f"{origin} does not fit the model. {details} Choose the preset that these weights are for.")
