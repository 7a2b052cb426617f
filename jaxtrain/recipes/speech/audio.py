"""Audio files, as one channel of float32 on the scale of 16-bit integers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import resample_poly

from jaxtrain.errors import UsageError, import_extra

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
FULL_SCALE = 32768


def speech_extra(module: str) -> Any:
    return import_extra(module, "speech", "The speech recipe")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = speech_extra("soundfile")
    try:
        # By descriptor, so that the content alone decides the format.
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            yield file
    except (OSError, ValueError) as error:
        raise UsageError(f"There is no audio file {path} to read: {error}") from error
    except soundfile.LibsndfileError as error:
        raise UsageError(f"Cannot read {path} as audio: {error.error_string}") from error


def seconds(path: Path) -> float:
    """From the header alone."""
    with _opened(path) as file:
        return file.frames / file.samplerate


def read_audio(path: Path, rate: int) -> np.ndarray:
    with _opened(path) as file:
        samples, own_rate = file.read(dtype="float32", always_2d=True).mean(1) * FULL_SCALE, file.samplerate
    if not np.isfinite(samples).all():
        raise UsageError(f"{path} has samples that are not finite.")
    return resample_poly(samples, rate, own_rate).astype(np.float32)
