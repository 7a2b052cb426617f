"""From samples to each frame's log-probabilities: whole utterances in batches, or one recording piece by piece."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from jaxtrain.data.ahead import ahead
from jaxtrain.data.ragged import batches_by, bucket, filled
from jaxtrain.recipes.speech import decode
from jaxtrain.recipes.speech.corpus import Text
from jaxtrain.recipes.speech.features import bins, context, features, window_and_hop
from jaxtrain.recipes.speech.model import Recogniser, network_inputs, recurrent_layers, timing
from jaxtrain.recipes.speech.vocabulary import Vocabulary
from jaxtrain.trees import Variables

Key = TypeVar("Key")
_STREAMED_OUTPUTS = 32  # At a time.


def can_stream(config: ConfigDict) -> bool:
    return not (config.model.rnn.bidirectional or config.features.standardise)


class Listener:
    def __init__(self, config: ConfigDict):
        self.config, self.vocabulary, self.forward = config, Vocabulary(config), jax.jit(self._forward)

    def _forward(
        self, variables: Variables, inputs: Mapping[str, Array], state: Array | None = None
    ) -> tuple[Any, ...]:
        outputs: Any = Recogniser(self.config).apply(variables, inputs, state)
        return jax.nn.log_softmax(outputs[0]), *outputs[1:]

    def __call__(
        self, variables: Variables, sounds: Iterable[tuple[Key, np.ndarray]]
    ) -> Iterator[tuple[Key, np.ndarray]]:
        """(T, classes) for each one's samples, under its key. Only those of about one length keep their order."""
        config, variables, size = self.config, jax.device_put(variables), self.config.test.batch_size
        frames = ((key, features(config.features, samples)) for key, samples in sounds)
        prepared = ((key, network_inputs(config, x, bucket(len(x), config.data.least_frames))) for key, x in frames)
        for batch in ahead(batches_by(prepared, lambda pair: len(pair[1]["features"]), size)):
            inputs = jax.tree.map(lambda *x: filled(np.stack(x), size), *(own for _, own in batch))
            outputs, lengths, _ = jax.device_get(self.forward(variables, inputs))
            yield from ((key, x[:length]) for (key, _), x, length in zip(batch, outputs, lengths, strict=False))

    def transcript(self, log_probabilities: np.ndarray) -> tuple[Text, float]:
        """With its negative log-probability."""
        blank, width = self.vocabulary.blank, self.config.test.beam
        ids, cost = (
            decode.beam_search(log_probabilities, blank, width) if width else decode.greedy(log_probabilities, blank)
        )
        return self.vocabulary.decode(ids), cost


class Stream:
    """One recording that arrives in pieces of any length. It gives what the whole would, in constant memory."""

    def __init__(self, listener: Listener, variables: Variables):
        config = listener.config
        assert can_stream(config)
        self._listener, self._variables, self._settings = listener, jax.device_put(variables), config.features
        self._timing, self._state = timing(config.model.conv), recurrent_layers(config.model).fresh_state(1)
        self._samples, self._repeated = np.zeros(0, np.float32), 0  # They begin with so many frames that are done.
        self._frames = self._padding = np.full((self._timing.padding, bins(config.features)), np.nan, np.float32)
        self._skipped, self._heard = 0, False  # Frames still to pass over, where the stride exceeds the span.

    def push(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """The log-probabilities (T, classes) of the frames that these samples complete."""
        new, (span, stride, _) = self._new_frames(samples, last), self._timing
        self._heard |= len(new) > 0
        self._frames = np.vstack([self._frames, new, *[self._padding] * (last and self._heard)])
        outputs = [np.zeros((0, len(self._listener.vocabulary.labels)), np.float32)]
        size = span + stride * (_STREAMED_OUTPUTS - 1)
        while len(window := self._frames[self._skipped :][:size]) >= span:
            inputs = {"features": filled(window, size), "kept": filled(~np.isnan(window), size), "length": len(window)}
            batch = {name: np.asarray(x)[None] for name, x in inputs.items()}
            found, count, self._state = self._listener.forward(self._variables, batch, self._state)
            outputs.append(np.asarray(found)[0, : count.item()])
            used = self._skipped + stride * count.item()
            self._frames, self._skipped = self._frames[used:], max(used - len(self._frames), 0)
        return np.vstack(outputs)

    def _new_frames(self, samples: np.ndarray, last: bool) -> np.ndarray:
        """Those that no later sample will change."""
        self._samples, margin = np.concatenate([self._samples, samples]), context(self._settings)
        frames = features(self._settings, self._samples)
        done = len(frames) if last else max(len(frames) - margin, self._repeated)
        new, self._repeated = frames[self._repeated : done], min(done, margin)
        self._samples = self._samples[(done - self._repeated) * window_and_hop(self._settings)[1] :]
        return new
