"""Flax variables as tensors with PyTorch's names and layouts."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxtrain.errors import UsageError, some
from jaxtrain.patterns import matches
from jaxtrain.trees import Tensors, named_leaves, with_leaves

log = logging.getLogger(__name__)

_TORCH_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def torch_name(name: str) -> str:
    """`params.decoder.conv_out.kernel` -> `decoder.conv_out.weight`."""
    _collection, *modules, leaf = name.split(".")
    return ".".join([*modules, _TORCH_LEAVES.get(leaf, leaf)])


def _torch_axes(name: str, rank: int) -> tuple[int, ...]:
    """Kernels are (..., in, out) in Flax and (out, in, ...) in PyTorch."""
    return (rank - 1, rank - 2, *range(rank - 2)) if name.endswith(".kernel") and rank > 1 else tuple(range(rank))


def require_distinct_names(variables: Any) -> None:
    """A tensor's name does not say its collection, and `kernel` and `scale` both become `weight`."""
    seen: dict[str, str] = {}
    for name in named_leaves(variables):
        if (other := seen.setdefault(torch_name(name), name)) != name:
            raise UsageError(f"The variables {other} and {name} would both be saved as {torch_name(name)}. Rename one.")


def to_torch(variables: Any) -> Tensors:
    require_distinct_names(variables)
    return {
        torch_name(name): np.asarray(leaf).transpose(_torch_axes(name, leaf.ndim)).copy()
        for name, leaf in named_leaves(variables).items()
    }


def from_torch(template: Any, tensors: Mapping[str, np.ndarray], origin: str, optional: Mapping[str, Any] = {}) -> Any:
    """Variables shaped like `template` (arrays or shapes), filled from `tensors`, which came from `origin`.

    Every variable must be there with the right shape. `optional` maps patterns of those that may be absent to
    their values.
    """
    leaves, missing, misshaped = {}, [], []
    for name, leaf in named_leaves(template).items():
        key, axes = torch_name(name), _torch_axes(name, leaf.ndim)
        expected = tuple(leaf.shape[axis] for axis in axes)
        defaults = [value for pattern, value in optional.items() if matches(key, [pattern])]
        if key not in tensors and defaults:
            leaves[name] = np.full(leaf.shape, defaults[0], leaf.dtype)
        elif key not in tensors:
            missing.append(key)
        elif tensors[key].shape != expected:
            misshaped.append(f"{key} is {tensors[key].shape}, not {expected}")
        else:
            leaves[name] = tensors[key].transpose(np.argsort(axes)).astype(leaf.dtype, order="C")
    _refuse(origin, {"Missing tensors": missing, "Wrong shapes": misshaped})
    return with_leaves(template, leaves)


def misfits(template: Any, tensors: Mapping[str, np.ndarray], patterns: Collection[str]) -> list[str]:
    """The variables whose tensors match the patterns and are missing or of another size."""
    keys = {name: (torch_name(name), leaf.size) for name, leaf in named_leaves(template).items()}
    return [
        name
        for name, (key, size) in keys.items()
        if matches(key, patterns) and (key not in tensors or tensors[key].size != size)
    ]


def refuse_extra_tensors(
    template: Any, tensors: Mapping[str, np.ndarray], origin: str, allowed: Collection[str] = ()
) -> None:
    """Tensors that the model has no place for mean that the file is of a larger model, unless a pattern allows them."""
    known = {torch_name(name) for name in named_leaves(template)}
    extra = [name for name in tensors if name not in known and not name.endswith("num_batches_tracked")]
    _refuse(origin, {"Tensors that the model does not have": [name for name in extra if not matches(name, allowed)]})
    if extra:
        log.warning("The model has no use for these: %s.", ", ".join(extra))


def _refuse(origin: str, problems: Mapping[str, list[str]]) -> None:
    if found := " ".join(f"{kind}: {some(names)}." for kind, names in problems.items() if names):
        raise UsageError(f"{origin} does not fit the model. {found} Choose the preset that these weights are for.")
