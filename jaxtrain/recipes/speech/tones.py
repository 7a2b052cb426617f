"""Synthetic utterances for the quick start."""

from typing import NamedTuple

import numpy as np

_LETTERS = "abcdefgh"
_BASE_HZ = 400  # The n-th letter is near n times this frequency.
_NOISE_STD = 200


class Tones(NamedTuple):
    """An utterance of two to five letters, each of which is a tone of its own pitch, in a little white noise."""

    seed: tuple[int, int]

    def text(self) -> str:
        letters, _ = self._draw_letters()
        return "".join(_LETTERS[letter] for letter in letters)

    def seconds(self) -> float:
        _, durations = self._draw_letters()
        return durations.sum()

    def synthesise(self, rate: int) -> np.ndarray:
        """Returns the float32 samples (N,), on the scale of 16-bit integers."""
        rng = np.random.default_rng([*self.seed, 1])
        letters, durations = self._draw_letters()
        parts = []
        for letter, (tone_seconds, silent_seconds) in zip(letters, durations, strict=True):
            frequency = _BASE_HZ * (1 + letter + rng.uniform(-0.2, 0.2))
            amplitude = rng.uniform(1000, 8000)
            times = np.arange(int(tone_seconds * rate)) / rate
            parts.append(amplitude * np.sin(2 * np.pi * frequency * times))
            parts.append(np.zeros(int(silent_seconds * rate)))
        return rng.normal(np.concatenate(parts), _NOISE_STD).astype(np.float32)

    def _draw_letters(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the letters' indices (N,), and the seconds (N, 2) of each one's tone and of the silence after it."""
        rng = np.random.default_rng(self.seed)
        letters = rng.integers(len(_LETTERS), size=rng.integers(2, 6))
        return letters, rng.uniform(0.04, [0.1, 0.06], (len(letters), 2))
