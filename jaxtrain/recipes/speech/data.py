"""Training examples, in batches of about one length."""

from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.images import list_pictures
from jaxtrain.data.loader import Batching
from jaxtrain.data.ragged import bucket, filled
from jaxtrain.errors import UsageError
from jaxtrain.recipes.speech import audio, augment
from jaxtrain.recipes.speech.corpus import Utterance, list_split
from jaxtrain.recipes.speech.features import features, most_frames
from jaxtrain.recipes.speech.losses import frames_needed
from jaxtrain.recipes.speech.model import network_inputs, timing
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables

_MEASURED_FILES = 1000


def require_unit(unit: str, utterances: list[Utterance]) -> None:
    if odd := next((x for x in utterances if x.text and isinstance(x.text, str) != (unit == "character")), None):
        kind = "a string" if isinstance(odd.text, str) else "a list"
        raise UsageError(f"{odd.where}: the text is {kind}, unlike the training data's, as data.unit={unit} says.")


class Examples:
    """The network's inputs, `labels` (N,) with their `label_count`, and whether it is `too_short` for them."""

    def __init__(self, config: ConfigDict):
        self._config, self._utterances = config, list_split(config.data, config.data.train_split)
        require_unit(config.data.unit, self._utterances)
        self._vocabulary, self._noises = Vocabulary(config), _noise_files(config.augment.background)
        for utterance in self._utterances:
            if strange := self._vocabulary.unknown(utterance.text):
                raise UsageError(f"{utterance.where}: data.vocabulary lacks the label {strange[0]!r}.")
        counts = np.array([len(self._vocabulary.encode(x.text)) for x in self._utterances])
        seconds = np.array([x.seconds for x in self._utterances])
        slowest = min(config.augment.tempo[0], 1) if config.augment.voice_chance else 1
        self._sizes = np.array(
            [bucket(most_frames(config.features, x / slowest), config.data.least_frames) for x in seconds]
        )
        # The labels' room follows from the frames', so that each size compiles once.
        self._room = {size: max(counts[self._sizes <= size].max(), 1) for size in np.unique(self._sizes)}
        self._size = self._sizes.max()
        self.batching = Batching(by_size=np.lexsort([counts, seconds.round(1), counts // 4]), for_batch=self.for_batch)

    def __len__(self) -> int:
        return len(self._utterances)

    def name(self, entry: int) -> str:
        return self._utterances[entry].where

    def for_batch(self, entries: list[int]) -> Self:
        source = copy(self)
        source._size = self._sizes[entries].max()
        return source

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        config, utterance, rate = self._config, self._utterances[entry], self._config.features.rate
        samples = augment.distorted(config.augment, utterance.read(rate), rate, self._noises, rng)
        frames, kept = augment.masked(config.augment.spectrum, features(config.features, samples)[: self._size], rng)
        inputs, ids = network_inputs(config, frames, self._size, kept), self._vocabulary.encode(utterance.text)
        labels, count = filled(np.array(ids, np.int32), self._room[self._size]), np.int32(len(ids))
        too_short = timing(config.model.conv).outputs(inputs["length"]) < frames_needed(labels, count)
        return inputs | {"labels": labels, "label_count": count, "too_short": too_short}


def _noise_files(folder: str) -> list[Path]:
    if folder and not (files := list_pictures(Path(folder).expanduser(), audio.SUFFIXES)):
        raise UsageError(f"augment.background={folder} holds no audio files ({', '.join(audio.SUFFIXES)}).")
    return files if folder else []


def with_statistics(config: ConfigDict, variables: Variables) -> Variables:
    """Each bin's mean and deviation, over the frames of some training utterances."""
    utterances, sums = list_split(config.data, config.data.train_split), np.zeros(())
    for entry in np.random.default_rng(config.seed).permutation(len(utterances))[:_MEASURED_FILES]:
        frames = features(config.features, utterances[entry].read(config.features.rate)).astype(float)
        sums = sums + np.stack([(frames**power).sum(0) for power in range(3)])
    if not sums[0].all():
        raise UsageError(f"No training utterance lasts as long as features.window_ms={config.features.window_ms}.")
    mean, squares = sums[1:] / sums[0]
    statistics = {"features.average": mean, "features.deviation": np.sqrt(np.maximum(squares - mean**2, 1e-6))}
    return variables | {"constants": {name: x.astype(np.float32) for name, x in statistics.items()}}
