"""PyTorch's pickled checkpoints, read without running anything that they contain."""

import argparse
import pickle
from pathlib import Path

import numpy as np

from jaxtrain.errors import UsageError, import_extra

PYTORCH_SUFFIXES = (".pth", ".pt", ".bin")


def read_pth(path: Path) -> dict[str, np.ndarray]:
    """The tensors under `state_dict`, else under `model`, else at the top, without a leading `module.`."""
    torch = import_extra("torch", "torch", f"Reading {path}")
    # An optimiser's state may hold NumPy scalars, under either name that NumPy has had for their constructor.
    scalar = np.float64().__reduce__()[0]
    numbers = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *(type(np.dtype(code)) for code in "fdil")]
    try:
        with torch.serialization.safe_globals([*numbers, argparse.Namespace]):  # Trainers save their flags too.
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
    return {
        str(name).removeprefix("module."): (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
        for name, tensor in saved.items()
        if isinstance(tensor, torch.Tensor)
    }
