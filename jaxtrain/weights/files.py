"""Reading and writing weights files, and downloading them from the Hugging Face hub."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.numpy

from jaxtrain.errors import UsageError
from jaxtrain.trees import Tensors
from jaxtrain.weights.pth import PYTORCH_SUFFIXES, read_pth

_OFFLINE_ADVICE = (
    "Download its model.safetensors yourself and pass --config.model.pretrained=FILE, or pass "
    "--config.model.pretrained= to start from random weights."
)


def read_tensors(path: Path) -> Tensors:
    """Reads a PyTorch checkpoint or a safetensors file, depending on the suffix."""
    if path.suffix.lower() in PYTORCH_SUFFIXES:
        return read_pth(path)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path} as a safetensors file: {error}") from error


def read_metadata(path: Path) -> dict[str, str]:
    """Returns the metadata of a safetensors file, and an empty dict for any other file."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}
    return {}


def to_safetensors(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    """Returns the bytes of a safetensors file that is marked as having PyTorch's layout."""
    return safetensors.numpy.save(tensors, metadata={"format": "pt", **metadata})


def read_pretrained(source: str, key: str = "model.pretrained", advice: str = _OFFLINE_ADVICE) -> Tensors:
    """Reads the tensors of a local file, or of a Hugging Face model such as `timm/resnet18.a1_in1k[@REVISION]`.

    If the download fails, the error names the config `key` that asked for it, and ends with the `advice`.
    """
    if Path(source).exists() or source.endswith((".safetensors", *PYTORCH_SUFFIXES)):
        return read_tensors(Path(source))
    return read_tensors(download_from_hub(source, ["model.safetensors"], key, advice))


def download_from_hub(source: str, names: Sequence[str], key: str, advice: str) -> Path:
    """Downloads the first of the named files that a Hugging Face model has, and returns its path in the local cache."""
    import huggingface_hub  # It is slow to import, and most commands never need it.

    name, *fallbacks = names
    repository, _, revision = source.partition("@")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # A download that breaks off raises the types of whichever HTTP client the hub uses.
        if fallbacks and isinstance(error, huggingface_hub.errors.EntryNotFoundError):
            return download_from_hub(source, fallbacks, key, advice)
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UsageError(
            f"Cannot get {key}={source!r} from the Hugging Face hub ({reason}). "
            f"If the connection broke, run the command again. {advice}"
        ) from error
