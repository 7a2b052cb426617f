"""From samples to frames of features, (T, F)."""

import numpy as np
from ml_collections import ConfigDict
from scipy.signal import spectrogram

from jaxtrain.recipes.speech.audio import speech_extra

KINDS = ("spectrogram", "log_mel", "mfcc")
_BINS = {"log_mel": 3 * 26, "mfcc": 3 * 13}  # With the first and second differences.


def window_and_hop(settings: ConfigDict) -> tuple[int, int]:
    """In samples."""
    return int(settings.rate * settings.window_ms / 1000 + 0.5), int(settings.rate * settings.hop_ms / 1000 + 0.5)


def bins(settings: ConfigDict) -> int:
    return _BINS.get(settings.kind) or window_and_hop(settings)[0] // 2 + 1


def context(settings: ConfigDict) -> int:
    """How many frames on either side a frame depends on: two for the differences, and one for the pre-emphasis."""
    return 3 if settings.kind in _BINS else 0


def most_frames(settings: ConfigDict, seconds: float) -> int:
    return int(seconds * settings.rate / window_and_hop(settings)[1]) + 1


def features(settings: ConfigDict, samples: np.ndarray) -> np.ndarray:
    """Less than a window of samples gives no frame."""
    (window, hop), samples = window_and_hop(settings), samples.astype(float)
    if len(samples) < window:
        return np.zeros((0, bins(settings)), np.float32)
    if settings.kind == "spectrogram":
        frames = np.log(spectrogram(samples, settings.rate, "hann", window, window - hop, detrend=False)[2].T + 1e-10)
    else:
        library, size = speech_extra("python_speech_features"), max(512, 1 << (window - 1).bit_length())
        given = samples, settings.rate, window / settings.rate, hop / settings.rate
        if settings.kind == "mfcc":
            frames = library.mfcc(*given, nfft=size, winfunc=np.hanning)
        else:
            frames = np.log(library.fbank(*given, nfft=size, winfunc=np.hanning)[0])
        frames = np.hstack([frames, first := library.delta(frames, 1), library.delta(first, 1)])
    if settings.standardise:
        frames = (frames - frames.mean()) / (frames.std() + 1e-6)
    return frames.astype(np.float32)
