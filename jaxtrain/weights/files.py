"""Weights in files and on the Hugging Face hub."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.numpy

from jaxtrain.errors import UsageError
from jaxtrain.trees import Tensors
from jaxtrain.weights.pth import PYTORCH_SUFFIXES, read_pth

_WITHOUT_THE_HUB = (
    "Download its model.safetensors yourself and pass --config.model.pretrained=FILE, or pass "
    "--config.model.pretrained= to start from random weights."
)


def read_tensors(path: Path) -> Tensors:
    if path.suffix.lower() in PYTORCH_SUFFIXES:
        return read_pth(path)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path} as a safetensors file: {error}") from error


def read_metadata(path: Path) -> dict[str, str]:
    """Of a safetensors file. Any other has none."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}
    return {}


def serialise(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    return safetensors.numpy.save(tensors, metadata={"format": "pt", **metadata})


def read_pretrained(source: str, key: str = "model.pretrained", advice: str = _WITHOUT_THE_HUB) -> Tensors:
    """The tensors of a file, or of a Hugging Face model such as `timm/resnet18.a1_in1k`, that a setting asks for."""
    if Path(source).exists() or source.endswith((".safetensors", *PYTORCH_SUFFIXES)):
        return read_tensors(Path(source))
    return read_tensors(from_hub(source, ["model.safetensors"], key, advice))


def from_hub(source: str, names: Sequence[str], key: str, advice: str) -> Path:
    """The first of those files that a Hugging Face model has, in the local cache."""
    import huggingface_hub  # Slow to import, and most commands never need it.

    try:
        return Path(huggingface_hub.hf_hub_download(source, names[0]))
    except Exception as error:  # A download that breaks off raises the kinds of whichever HTTP client the hub uses.
        if names[1:] and isinstance(error, huggingface_hub.errors.EntryNotFoundError):
            return from_hub(source, names[1:], key, advice)
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UsageError(
            f"Cannot get {key}={source!r} from the Hugging Face hub ({reason}). "
            f"If the connection broke, run the command again. {advice}"
        ) from error
