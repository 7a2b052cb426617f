"""Augments waveforms with tempo, gain, pitch and noise, and their features with SpecAugment (Park et al., 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.signal import resample_poly

from jaxtrain.recipes.speech.audio import FULL_SCALE, read_audio

Range = tuple[float, float]


@dataclass(frozen=True)
class SpecAugmentSettings:
    """The config's `augment.spectrum` section. Each tuple has one value for each masking policy."""

    chance: float
    bins: tuple[int, ...]
    frames: tuple[int, ...]
    masks: tuple[int, ...]
    warp: int


@dataclass(frozen=True)
class AugmentSettings:
    """The config's `augment` section."""

    normal: bool
    voice_chance: float
    tempo: Range
    gain_db: Range
    pitch_cents: Range
    white_chance: float
    snr_db: Range
    background_chance: float
    background_level: Range
    spectrum: SpecAugmentSettings


def augment_waveform(
    settings: AugmentSettings, samples: np.ndarray, rate: int, noise_files: Sequence[Path], rng: np.random.Generator
) -> np.ndarray:
    """Changes the voice in samples (N,), adds white noise and adds a background, each with its own probability."""
    if not len(samples):
        return samples
    if rng.random() < settings.voice_chance:
        tempo = _draw_in_range(settings.tempo, settings.normal, rng)
        gain_db = _draw_in_range(settings.gain_db, settings.normal, rng)
        cents = _draw_in_range(settings.pitch_cents, settings.normal, rng)
        samples = change_tempo_and_pitch(samples, rate, tempo, cents) * 10 ** (gain_db / 20)
    if rng.random() < settings.white_chance:
        snr_db = _draw_in_range(settings.snr_db, settings.normal, rng)
        samples = samples + rng.normal(0, _rms(samples) / 10 ** (snr_db / 20), len(samples))
    if noise_files and rng.random() < settings.background_chance:
        noise = read_audio(noise_files[int(rng.integers(len(noise_files)))], rate)
        samples = _add_background(settings, samples, noise, rng)
    return samples.clip(-FULL_SCALE, FULL_SCALE - 1)


def _draw_in_range(limits: Range, normal: bool, rng: np.random.Generator, mean: float | None = None) -> float:
    """Draws from a uniform distribution, or from a truncated normal one whose mean defaults to the range's middle."""
    low, high = limits
    uniform_value = rng.uniform(low, high)  # This is drawn in both cases, so that existing runs resume exactly.
    if not normal:
        return uniform_value
    if mean is None:
        mean = (low + high) / 2
    while True:
        value = rng.normal(mean, (high - low) / 3)
        if low <= value <= high:
            return value


def change_tempo_and_pitch(samples: np.ndarray, rate: int, tempo: float, cents: float) -> np.ndarray:
    """Returns the samples `tempo` times as fast, and `cents` hundredths of a semitone higher."""
    # Resampling changes the pitch and the tempo together, and time stretching then corrects the tempo.
    pitch_factor = Fraction(2 ** (cents / 1200)).limit_denominator(100)
    resampled = resample_poly(samples, pitch_factor.denominator, pitch_factor.numerator)
    padded = np.pad(resampled, (0, rate // 4))  # FFmpeg's filter may lose its last window, so that is made silence.
    stretched = _time_stretch(padded, rate, tempo / pitch_factor)
    return stretched[: round(len(samples) / tempo)]


def _time_stretch(samples: np.ndarray, rate: int, tempo: float) -> np.ndarray:
    """Changes the tempo but not the pitch, with FFmpeg's `atempo` filter."""
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
    frame.sample_rate = rate
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
    graph.link_nodes(source, graph.add("atempo", str(tempo)), graph.add("abuffersink")).configure()
    graph.push(frame)
    graph.push(None)
    chunks = []
    try:
        while True:
            chunks.append(graph.pull().to_ndarray()[0])
    except av.EOFError:
        return np.concatenate(chunks)


def _add_background(
    settings: AugmentSettings, samples: np.ndarray, noise: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Mixes in a random excerpt of the noise, unless the noise is shorter than the samples."""
    if len(noise) < len(samples):
        return samples
    start = rng.integers(len(noise) - len(samples) + 1)
    excerpt = noise[start : start + len(samples)]
    level = _draw_in_range(settings.background_level, settings.normal, rng, mean=settings.background_level[0])
    return samples + excerpt * (level * _rms(samples) / (_rms(excerpt) or 1))


def _rms(samples: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(samples, dtype=float))))


def spec_augment(
    settings: SpecAugmentSettings, frames: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frames (T, F) warped in time, and a mask (T, F) that is False in the masked bands.

    The network applies the mask after it has normalised the features, so that a masked cell holds its bin's mean.
    """
    kept = np.ones(frames.shape, bool)
    if rng.random() >= settings.chance:
        return frames, kept
    if settings.warp > 0 and len(frames) > 2 * settings.warp:
        frames = _warp_time(frames, settings.warp, rng)
    frame_count, bin_count = frames.shape
    policy = rng.integers(len(settings.masks))
    for _ in range(settings.masks[policy]):
        kept[:, _draw_band(bin_count, settings.bins[policy], rng)] = False
        kept[_draw_band(frame_count, settings.frames[policy], rng)] = False
    return frames, kept


def _warp_time(frames: np.ndarray, max_shift: int, rng: np.random.Generator) -> np.ndarray:
    """Moves one random frame by up to `max_shift` frames, and stretches time linearly on either side of it."""
    count = len(frames)
    source = int(rng.integers(max_shift, count - max_shift))
    destination = float(np.clip(source + rng.integers(-max_shift, max_shift + 1), 0.5, count - 1.5))
    times = np.interp(np.arange(count), [0, destination, count - 1], [0, source, count - 1])
    return make_interp_spline(np.arange(count), frames, 1)(times).astype(np.float32)


def _draw_band(length: int, width_limit: int, rng: np.random.Generator) -> slice:
    width = min(int(rng.uniform(0, width_limit)), length)
    start = rng.integers(length - width + 1)
    return slice(start, start + width)
