"""Changing how an utterance sounds, and SpecAugment (Park et al., 2019)."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from ml_collections import ConfigDict
from scipy.interpolate import make_interp_spline
from scipy.signal import resample_poly

from jaxtrain.recipes.speech.audio import FULL_SCALE, read_audio


def _drawn(settings: ConfigDict, limits: Sequence[float], rng: np.random.Generator, from_lowest: bool = False) -> float:
    """Uniform, or else normal round the middle or the lowest value."""
    low, high = limits
    value = rng.uniform(low, high)
    while (
        settings.normal
        and not low <= (value := rng.normal(low if from_lowest else (low + high) / 2, (high - low) / 3)) <= high
    ):
        pass
    return value


def retimed(samples: np.ndarray, rate: int, tempo: float, cents: float) -> np.ndarray:
    """So many times as fast, and so many hundredths of a semitone higher."""
    pitch, length = Fraction(2 ** (cents / 1200)).limit_denominator(100), round(len(samples) / tempo)
    # FFmpeg's filter may lose the last window, so that is silence.
    higher = np.pad(resample_poly(samples, pitch.denominator, pitch.numerator), (0, rate // 4))
    frame = av.AudioFrame.from_ndarray(higher[None].astype(np.float32), "flt", "mono")
    frame.sample_rate, graph = rate, av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
    graph.link_nodes(source, graph.add("atempo", str(tempo / pitch)), graph.add("abuffersink")).configure()
    graph.push(frame)
    graph.push(None)
    pieces = []
    try:
        while True:
            pieces.append(graph.pull().to_ndarray()[0])
    except av.EOFError:
        return np.concatenate(pieces)[:length]


def _rms(samples: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(samples, dtype=float))))


def distorted(
    settings: ConfigDict, samples: np.ndarray, rate: int, noises: Sequence[Path], rng: np.random.Generator
) -> np.ndarray:
    if not len(samples):
        return samples
    if rng.random() < settings.voice_chance:
        tempo, gain, cents = (_drawn(settings, settings[key], rng) for key in ("tempo", "gain_db", "pitch_cents"))
        samples = retimed(samples, rate, tempo, cents) * 10 ** (gain / 20)
    if rng.random() < settings.white_chance:
        samples = samples + rng.normal(
            0, _rms(samples) / 10 ** (_drawn(settings, settings.snr_db, rng) / 20), len(samples)
        )
    if noises and rng.random() < settings.background_chance:
        noise = read_audio(noises[int(rng.integers(len(noises)))], rate)
        if len(noise) >= len(samples):
            excerpt = noise[rng.integers(len(noise) - len(samples) + 1) :][: len(samples)]
            level = _drawn(settings, settings.background_level, rng, from_lowest=True)
            samples = samples + excerpt * (level * _rms(samples) / (_rms(excerpt) or 1))
    return samples.clip(-FULL_SCALE, FULL_SCALE - 1)


def masked(settings: ConfigDict, frames: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Frames (T, F) warped in time, and which of their cells the masks leave."""
    kept, count = np.ones(frames.shape, bool), len(frames)
    if rng.random() >= settings.chance:
        return frames, kept
    if count > 2 * settings.warp > 0:
        point = rng.integers(settings.warp, count - settings.warp)
        target = np.clip(point + rng.integers(-settings.warp, settings.warp + 1), 0.5, count - 1.5)
        times = np.interp(np.arange(count), [0, target, count - 1], [0, point, count - 1])
        frames = make_interp_spline(np.arange(count), frames, 1)(times).astype(np.float32)
    policy = rng.integers(len(settings.masks))
    for along, widest in ((kept.T, settings.bins[policy]), (kept, settings.frames[policy])) * settings.masks[policy]:
        width = min(int(rng.uniform(0, widest)), len(along))
        along[rng.integers(len(along) - width + 1) :][:width] = False
    return frames, kept
