"""Computes each frame's log-probabilities: for whole utterances in batches, or for one recording as a stream."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.ahead import prefetch
from jaxtrain.data.ragged import batches_by, pad_batch, round_up_to_bucket
from jaxtrain.recipes.speech.decode import beam_search, greedy_search
from jaxtrain.recipes.speech.features import compute_features
from jaxtrain.recipes.speech.manifests import Text
from jaxtrain.recipes.speech.model import ModelSettings, Recogniser, make_rnn, network_inputs
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables

Key = TypeVar("Key")
_STREAM_CHUNK_OUTPUTS = 32  # A stream computes at most this many output frames in one call of the network.


def can_stream(settings: ModelSettings) -> bool:
    """Returns whether the outputs can be computed without seeing the whole recording."""
    return not (settings.rnn.bidirectional or settings.features.standardise)


def _forward(
    settings: ModelSettings, variables: Variables, inputs: Mapping[str, Array], state: Array | None = None
) -> tuple[Array, Array, Array]:
    """Returns the log-probabilities (B, T, classes), their lengths (B,), and the recurrent state."""
    output: Any = Recogniser(settings).apply(variables, inputs, state)
    return jax.nn.log_softmax(output.logits), output.lengths, output.state


class Transcriber:
    """The compiled network in inference mode, with its decoder."""

    def __init__(self, config: ConfigDict):
        self.settings = ModelSettings.from_config(config)
        self.vocabulary = Vocabulary(config)
        self.forward = jax.jit(partial(_forward, self.settings))
        self._batch_size = config.test.batch_size
        self._beam_width = config.test.beam
        self._min_frames = config.data.least_frames

    def log_probabilities(
        self, variables: Variables, recordings: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, np.ndarray]]:
        """Yields each recording's key with its log-probabilities (T, classes), from pairs of a key and samples (N,).

        Recordings are batched by their length, so they may come out in another order.
        """
        variables = jax.device_put(variables)
        keyed_inputs = ((key, self._prepare_inputs(samples)) for key, samples in recordings)
        for batch in prefetch(batches_by(keyed_inputs, lambda pair: len(pair[1]["features"]), self._batch_size)):
            keys, inputs = zip(*batch, strict=True)
            stacked = jax.tree.map(lambda *arrays: pad_batch(np.stack(arrays), self._batch_size), *inputs)
            outputs, lengths, _ = jax.device_get(self.forward(variables, stacked))
            for row, key in enumerate(keys):
                yield key, outputs[row, : lengths[row]]

    def decode(self, log_probabilities: np.ndarray) -> tuple[Text, float]:
        """Returns the transcript of log-probabilities (T, classes), and its negative log-probability."""
        if self._beam_width:
            labels, cost = beam_search(log_probabilities, self.vocabulary.blank, self._beam_width)
        else:
            labels, cost = greedy_search(log_probabilities, self.vocabulary.blank)
        return self.vocabulary.decode(labels), cost

    def _prepare_inputs(self, samples: np.ndarray) -> dict[str, Any]:
        frames = compute_features(self.settings.features, samples)
        return network_inputs(self.settings.conv, frames, round_up_to_bucket(len(frames), self._min_frames))


class Stream:
    """One recording that arrives in chunks of any length. It gives the whole recording's outputs in constant memory."""

    def __init__(self, transcriber: Transcriber, variables: Variables):
        settings = transcriber.settings
        assert can_stream(settings)
        self._forward = transcriber.forward
        self._variables = jax.device_put(variables)
        self._settings = settings
        self._state = make_rnn(settings).fresh_state(1)

        self._samples = np.zeros(0, np.float32)
        self._emitted_frames = 0  # The samples begin with this many finished frames, which are kept as context.
        self._has_frames = False

        # NaN marks the frames of padding, which the network masks.
        self._padding = np.full((settings.conv.time_padding, settings.features.bin_count), np.nan, np.float32)
        self._frames = self._padding
        self._frames_to_skip = 0  # A stride longer than the receptive field jumps over frames that are yet to come.

    def push(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """Returns the log-probabilities (T, classes) of the output frames that these samples (N,) complete."""
        new_frames = self._finish_frames(samples, last)
        self._has_frames |= len(new_frames) > 0
        self._frames = np.vstack([self._frames, new_frames])
        if last and self._has_frames:
            self._frames = np.vstack([self._frames, self._padding])

        outputs = [np.zeros((0, self._settings.class_count), np.float32)]
        while len(self._frames) - self._frames_to_skip >= self._settings.conv.receptive_field:
            outputs.append(self._consume_frames())
        return np.vstack(outputs)

    def _finish_frames(self, samples: np.ndarray, last: bool) -> np.ndarray:
        """Buffers the samples, and returns the new frames (T, F) that no later sample can change."""
        features = self._settings.features
        self._samples = np.concatenate([self._samples, samples])
        frames = compute_features(features, self._samples)
        finished = len(frames) if last else max(len(frames) - features.context_frames, self._emitted_frames)
        new_frames = frames[self._emitted_frames : finished]
        self._emitted_frames = min(finished, features.context_frames)
        self._samples = self._samples[(finished - self._emitted_frames) * features.hop_samples :]
        return new_frames

    def _consume_frames(self) -> np.ndarray:
        """Runs the network on the next chunk of buffered frames, and drops those that no later output needs."""
        conv = self._settings.conv
        chunk_size = conv.receptive_field + conv.total_stride * (_STREAM_CHUNK_OUTPUTS - 1)
        chunk = self._frames[self._frames_to_skip : self._frames_to_skip + chunk_size]
        inputs = {
            "features": pad_batch(chunk, chunk_size)[None],
            "kept": pad_batch(~np.isnan(chunk), chunk_size)[None],
            "length": np.array([len(chunk)]),
        }
        outputs, lengths, self._state = self._forward(self._variables, inputs, self._state)
        output_count = lengths.item()
        consumed = self._frames_to_skip + conv.total_stride * output_count
        self._frames_to_skip = max(consumed - len(self._frames), 0)
        self._frames = self._frames[consumed:]
        return np.asarray(outputs)[0, :output_count]
