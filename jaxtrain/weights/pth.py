"""PyTorch's pickled checkpoints, read without running anything that they contain."""

import argparse
import pickle
from pathlib import Path

import numpy as np

from jaxtrain.errors import UsageError, import_extra

PYTORCH_SUFFIXES = (".pth", ".pt", ".bin")


def _harmless_globals() -> list:
    """Returns what checkpoints commonly hold besides tensors: NumPy scalars, and the trainer's parsed flags."""
    scalar_constructor = np.float64().__reduce__()[0]
    under_its_numpy_1_name = (scalar_constructor, "numpy.core.multiarray.scalar")
    dtype_classes = [type(np.dtype(code)) for code in "fdil"]
    return [scalar_constructor, under_its_numpy_1_name, np.dtype, *dtype_classes, argparse.Namespace]


def read_pth(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors under `state_dict`, or else under `model`, or else at the top level of the file.

    Floats become float32, and the prefix `module.` of PyTorch's data-parallel wrappers is removed.
    """
    torch = import_extra("torch", "torch", f"Reading {path}")
    try:
        with torch.serialization.safe_globals(_harmless_globals()):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is refused: it is not a file of tensors and numbers alone, and may hold code."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise UsageError(f"Cannot read {path} as a PyTorch file: {error}") from error
    if isinstance(saved, dict):
        saved = saved.get("state_dict", saved.get("model", saved))
    if not isinstance(saved, dict):
        raise UsageError(f"{path} holds a {type(saved).__name__}, not a dictionary of tensors.")

    tensors = {}
    for name, value in saved.items():
        if isinstance(value, torch.Tensor):
            tensor = value.float() if value.is_floating_point() else value
            tensors[str(name).removeprefix("module.")] = tensor.detach().numpy()
    return tensors
