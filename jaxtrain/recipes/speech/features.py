"""Computes frames of features (T, F) from samples: a log spectrogram, log-mel energies or MFCCs."""

from dataclasses import dataclass

import numpy as np
from scipy.signal import spectrogram

from jaxtrain.recipes.speech.audio import import_speech_extra

KINDS = ("spectrogram", "log_mel", "mfcc")
_COEFFICIENTS = {"log_mel": 26, "mfcc": 13}  # These are the defaults of python_speech_features.
_MIN_FFT_SIZE = 512


@dataclass(frozen=True)
class FeatureSettings:
    """The config's `features` section."""

    kind: str
    rate: int
    window_ms: float
    hop_ms: float
    standardise: bool

    @property
    def window_samples(self) -> int:
        return int(self.rate * self.window_ms / 1000 + 0.5)

    @property
    def hop_samples(self) -> int:
        return int(self.rate * self.hop_ms / 1000 + 0.5)

    @property
    def bin_count(self) -> int:
        """The number F of features in a frame. Mel features come with their deltas and delta-deltas."""
        if self.kind == "spectrogram":
            return self.window_samples // 2 + 1
        return 3 * _COEFFICIENTS[self.kind]

    @property
    def context_frames(self) -> int:
        """How many frames on either side a frame depends on: two through the deltas, and one through pre-emphasis."""
        return 0 if self.kind == "spectrogram" else 3

    def max_frames(self, seconds: float) -> int:
        """Returns an upper bound on the number of frames in a recording of this duration."""
        return int(seconds * self.rate / self.hop_samples) + 1


def compute_features(settings: FeatureSettings, samples: np.ndarray) -> np.ndarray:
    """Returns the float32 frames (T, F) of samples (N,). Less than one window of samples gives no frame."""
    if len(samples) < settings.window_samples:
        return np.zeros((0, settings.bin_count), np.float32)
    samples = samples.astype(float)
    frames = _log_spectrogram(settings, samples) if settings.kind == "spectrogram" else _mel_features(settings, samples)
    if settings.standardise:
        frames = (frames - frames.mean()) / (frames.std() + 1e-6)
    return frames.astype(np.float32)


def _log_spectrogram(settings: FeatureSettings, samples: np.ndarray) -> np.ndarray:
    overlap = settings.window_samples - settings.hop_samples
    _, _, power = spectrogram(samples, settings.rate, "hann", settings.window_samples, overlap, detrend=False)
    return np.log(power.T + 1e-10)


def _mel_features(settings: FeatureSettings, samples: np.ndarray) -> np.ndarray:
    """Returns log-mel energies or MFCCs, followed by their deltas and delta-deltas."""
    speech_features = import_speech_extra("python_speech_features")
    next_power_of_two = 1 << (settings.window_samples - 1).bit_length()
    options = {
        "samplerate": settings.rate,
        "winlen": settings.window_samples / settings.rate,
        "winstep": settings.hop_samples / settings.rate,
        "nfft": max(_MIN_FFT_SIZE, next_power_of_two),
        "winfunc": np.hanning,
    }
    if settings.kind == "mfcc":
        coefficients = speech_features.mfcc(samples, **options)
    else:
        energies, _ = speech_features.fbank(samples, **options)
        coefficients = np.log(energies)
    deltas = speech_features.delta(coefficients, 1)
    return np.hstack([coefficients, deltas, speech_features.delta(deltas, 1)])
