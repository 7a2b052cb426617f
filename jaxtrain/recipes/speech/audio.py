"""Reads audio files as mono float32 samples on the scale of 16-bit integers."""

import math
import re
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
_SHORT_WAV = re.compile(r"^data : (?P<stated>\d+) \(should be (?P<found>\d+)\)", re.MULTILINE)  # In libsndfile's log.
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # A recorder that writes to a pipe states at least this size.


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
        sizes = _SHORT_WAV.search(file.extra_info)
        if sizes and int(sizes["found"]) < int(sizes["stated"]) < _UNKNOWN_WAV_SIZE:
            raise UsageError(f"{path} is cut short: it has {sizes['found']} of its {sizes['stated']} bytes of sound.")
        return file.frames / file.samplerate


def read_audio(path: Path, rate: int, offset: float = 0, seconds: float = math.inf) -> np.ndarray:
    """Returns a file's samples (N,) from `offset` seconds on, with its channels averaged and resampled to `rate`."""
    with _open_audio(path) as file:
        file_rate = file.samplerate
        start = round(offset * file_rate)
        count = round(min(seconds * file_rate, file.frames - start))
        if start:
            file.seek(start)
        samples = file.read(count, dtype="float32", always_2d=True).mean(1) * FULL_SCALE
        if len(samples) < count and file.format != "MP3":  # The length of an MP3 file may be an estimate.
            raise UsageError(f"{path} is cut short: it ends after {(start + len(samples)) / file_rate:.2f} seconds.")
    if not np.isfinite(samples).all():
        raise UsageError(f"{path} has samples that are not finite.")
    return resample_poly(samples, rate, file_rate).astype(np.float32)
