"""Training examples, in batches of similar length, and the statistics that normalise their features."""

from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict

from jaxtrain.config.settings import settings_from
from jaxtrain.data.loader import Batching
from jaxtrain.data.ragged import pad_batch, round_up_to_bucket
from jaxtrain.errors import UsageError
from jaxtrain.recipes.speech.audio import AUDIO_SUFFIXES, list_audio_files
from jaxtrain.recipes.speech.augment import AugmentSettings, augment_waveform, spec_augment
from jaxtrain.recipes.speech.corpus import list_split, require_unit
from jaxtrain.recipes.speech.features import FeatureSettings, compute_features
from jaxtrain.recipes.speech.losses import min_ctc_frames
from jaxtrain.recipes.speech.model import ConvSettings, network_inputs
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables

_STATISTICS_UTTERANCES = 1000


class TrainingUtterances:
    """A `Source` of augmented utterances.

    An example has the `network_inputs`, the padded `labels` (N,) with their `label_count`, and `too_short`, which says
    that the network's output has too few frames for the labels.
    """

    def __init__(self, config: ConfigDict):
        self._features = settings_from(FeatureSettings, config.features)
        self._augment = settings_from(AugmentSettings, config.augment)
        self._conv = settings_from(ConvSettings, config.model.conv)
        self._utterances = list_split(config.data, config.data.train_split)
        require_unit(config.data.unit, self._utterances)
        self._vocabulary = Vocabulary(config)
        self._noise_files = _list_noise_files(config.augment.background)
        for utterance in self._utterances:
            if unknown := self._vocabulary.unknown_labels(utterance.text):
                raise UsageError(f"{utterance.where}: data.vocabulary lacks the label {unknown[0]!r}.")

        label_counts = np.array([len(self._vocabulary.encode(utterance.text)) for utterance in self._utterances])
        durations = np.array([utterance.seconds for utterance in self._utterances])
        self._frame_buckets = self._bucket_durations(durations, config.data.least_frames)
        # The labels' padding follows from the frames' padding, so that each bucket compiles once.
        self._max_labels_by_bucket = {
            frames: max(label_counts[self._frame_buckets <= frames].max(), 1)
            for frames in np.unique(self._frame_buckets)
        }
        self._max_frames = self._frame_buckets.max()
        # `lexsort` sorts by its last key first: by the rough number of labels, and within that by duration.
        order = np.lexsort([label_counts, durations.round(1), label_counts // 4])
        self.batching = Batching(by_size=order, for_batch=self.for_batch)

    def __len__(self) -> int:
        return len(self._utterances)

    def name(self, entry: int) -> str:
        return self._utterances[entry].where

    def for_batch(self, entries: list[int]) -> Self:
        """Returns a copy that pads only as far as the longest of these entries needs."""
        source = copy(self)
        source._max_frames = self._frame_buckets[entries].max()
        return source

    def example(self, entry: int, rng: np.random.Generator) -> dict[str, Any]:
        utterance = self._utterances[entry]
        rate = self._features.rate
        samples = augment_waveform(self._augment, utterance.read(rate), rate, self._noise_files, rng)
        frames = compute_features(self._features, samples)[: self._max_frames]
        frames, kept = spec_augment(self._augment.spectrum, frames, rng)
        inputs = network_inputs(self._conv, frames, self._max_frames, kept)

        labels = np.array(self._vocabulary.encode(utterance.text), np.int32)
        label_count = np.int32(len(labels))
        labels = pad_batch(labels, self._max_labels_by_bucket[self._max_frames])
        too_short = self._conv.output_length(inputs["length"]) < min_ctc_frames(labels, label_count)
        return inputs | {"labels": labels, "label_count": label_count, "too_short": too_short}

    def _bucket_durations(self, durations: np.ndarray, min_frames: int) -> np.ndarray:
        """Returns the padded number of frames (N,) that holds each utterance even at the slowest augmented tempo."""
        slowest_tempo = min(self._augment.tempo[0], 1) if self._augment.voice_chance else 1
        frame_counts = [self._features.max_frames(seconds / slowest_tempo) for seconds in durations]
        return np.array([round_up_to_bucket(count, min_frames) for count in frame_counts])


def _list_noise_files(folder: str) -> list[Path]:
    if not folder:
        return []
    files = list_audio_files(Path(folder).expanduser())
    if not files:
        raise UsageError(f"augment.background={folder} holds no audio files ({', '.join(AUDIO_SUFFIXES)}).")
    return files


def measure_feature_statistics(config: ConfigDict, variables: Variables) -> Variables:
    """Returns the variables with each bin's mean and standard deviation over a sample of the training utterances."""
    settings = settings_from(FeatureSettings, config.features)
    utterances = list_split(config.data, config.data.train_split)
    frame_count = 0
    sums = np.zeros(settings.bin_count)
    square_sums = np.zeros(settings.bin_count)
    for entry in np.random.default_rng(config.seed).permutation(len(utterances))[:_STATISTICS_UTTERANCES]:
        frames = compute_features(settings, utterances[entry].read(settings.rate)).astype(float)
        frame_count += len(frames)
        sums += frames.sum(0)
        square_sums += (frames**2).sum(0)
    if not frame_count:
        raise UsageError(f"No training utterance lasts as long as features.window_ms={settings.window_ms}.")
    mean = sums / frame_count
    deviation = np.sqrt(np.maximum(square_sums / frame_count - mean**2, 1e-6))
    constants = {"features.average": mean.astype(np.float32), "features.deviation": deviation.astype(np.float32)}
    return variables | {"constants": constants}
