"""Pytrees addressed by dotted names such as `encoder.conv1.kernel`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

Tree = TypeVar("Tree")

Variables = dict[str, Any]
"""A model's Flax collections by name, such as `params` and `batch_stats`. Objectives train the one named `params`."""

Tensors = dict[str, np.ndarray]
"""Weights with PyTorch's names and layouts."""


def _dotted_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: Any) -> dict[str, Any]:
    """Flattens a pytree into a dict of its leaves by dotted name."""
    return {_dotted_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def leaves_under(tree: Any, path: str) -> dict[str, Any]:
    """Returns the leaves of the subtree at `path`, under their full names, so that `with_leaves` can put them back."""
    return {name: leaf for name, leaf in named_leaves(tree).items() if f"{name}.".startswith(f"{path}.")}


def with_leaves(tree: Tree, leaves: Mapping[str, Any]) -> Tree:
    """Returns a copy of `tree` with the named leaves replaced."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(_dotted_name(path), leaf), tree)
