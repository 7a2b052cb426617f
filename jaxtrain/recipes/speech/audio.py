"""Reads audio files as mono float32 samples on the scale of 16-bit integers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import resample_poly

from jaxtrain.data.images import list_pictures
from jaxtrain.errors import UsageError, import_extra

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
FULL_SCALE = 32768


def import_speech_extra(module: str) -> Any:
    return import_extra(module, "speech", "The speech recipe")


def list_audio_files(folder: Path) -> list[Path]:
    """Returns the audio files in a folder and its subfolders."""
    return list_pictures(folder, AUDIO_SUFFIXES)


@contextmanager
def _open_audio(path: Path) -> Iterator[Any]:
    soundfile = import_speech_extra("soundfile")
    try:
        # Given a descriptor instead of a name, soundfile detects the format from the content alone.
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            yield file
    except (OSError, ValueError) as error:
        raise UsageError(f"There is no audio file {path} to read: {error}") from error
    except soundfile.LibsndfileError as error:
        raise UsageError(f"Cannot read {path} as audio: {error.error_string}") from error


def read_duration(path: Path) -> float:
    """Returns a file's duration in seconds, from its header alone."""
    with _open_audio(path) as file:
        return file.frames / file.samplerate


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Returns a file's samples (N,), with its channels averaged and resampled to `rate`."""
    with _open_audio(path) as file:
        samples = file.read(dtype="float32", always_2d=True).mean(1) * FULL_SCALE
        file_rate = file.samplerate
    if not np.isfinite(samples).all():
        raise UsageError(f"{path} has samples that are not finite.")
    return resample_poly(samples, rate, file_rate).astype(np.float32)
