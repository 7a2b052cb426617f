"""Error rates of a model, or of saved transcripts, on the held-out split."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mode
from typing import Self

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.ragged import bucket, filled
from jaxtrain.data.text import read_lines
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.speech import losses
from jaxtrain.recipes.speech.corpus import Text, list_split, name_and_text, unit_of
from jaxtrain.recipes.speech.data import require_unit
from jaxtrain.recipes.speech.inference import Listener
from jaxtrain.recipes.speech.metrics import edits, error_rate
from jaxtrain.trees import Variables

FILE = "transcripts.jsonl"
_ctc = jax.jit(losses.ctc, static_argnums=4)


def _shown(text: Text) -> str:
    return text if isinstance(text, str) else " ".join(text)


class Evaluator:
    """`CER` is over characters or labels, whichever the texts are. The baseline always hears the commonest text."""

    def __init__(self, config: ConfigDict, listener: Listener):
        self._config, self._listener, self._utterances = config, listener, list_split(config.data, config.data.split)
        self._unit = config.data.unit or unit_of(self._utterances)
        require_unit(self._unit, self._utterances)
        self._truths = [utterance.text for utterance in self._utterances]
        if not any(self._truths):
            raise NothingToScore(f"The split {config.data.split!r} of {config.data.root} has no transcripts.")
        usual = mode(map(tuple, self._truths))
        usual_text: Text = "".join(usual) if self._unit == "character" else list(usual)
        self._baseline = self._scores([usual_text] * len(self._truths)).get(config.test.metric)

    def checked(self) -> Self:
        """A file that is damaged past its header would otherwise end the run at its first evaluation."""
        for utterance in self._utterances:
            utterance.read(self._config.features.rate)
        return self

    def __call__(self, variables: Variables) -> Evaluation:
        places, rate = multihost.share(range(len(self._utterances))), self._config.features.rate
        found = self._listener(variables, ((place, self._utterances[place].read(rate)) for place in places))
        own = [(place, (self._listener.transcript(x)[0], self._loss(self._truths[place], x))) for place, x in found]
        heard, costs = zip(*multihost.gather_in_order(own), strict=True)
        result, known = self._rated(heard), [cost for cost in costs if cost is not None]
        result.scores["loss"] = float(np.mean(known)) if known else np.nan
        return result

    def score_file(self, path: Path) -> Evaluation:
        path = path / FILE if path.is_dir() else path
        heard = dict(name_and_text(*line) for line in read_lines(path))
        if absent := next((x for x in self._utterances if x.name not in heard), None):
            raise UsageError(
                f"{path} has no transcript of {absent.name}, which data.split={self._config.data.split} has."
            )
        texts = [heard[utterance.name] for utterance in self._utterances]
        if self._unit == "character":
            return self._rated(["".join(text) for text in texts])
        return self._rated([text.split() if isinstance(text, str) else text for text in texts])

    def _loss(self, text: Text, log_probabilities: np.ndarray) -> float | None:
        """None if the model cannot say that text in so many frames, or at all."""
        vocabulary, frames = self._listener.vocabulary, len(log_probabilities)
        if vocabulary.unknown(text):
            return None
        labels, size = np.array(vocabulary.encode(text), np.int32), bucket(frames, 4 * self._config.data.least_frames)
        if frames < losses.frames_needed(labels, count := np.array(len(labels))):
            return None
        arrays = filled(log_probabilities, size), np.array(frames), filled(labels, size), count
        return _ctc(*(x[None] for x in arrays), vocabulary.blank).item()

    def _scores(self, heard: Sequence[Text]) -> dict[str, float]:
        scores = {"CER": error_rate(self._truths, heard)}
        if self._unit == "character":
            scores["WER"] = error_rate(*([_shown(text).split() for text in texts] for texts in (self._truths, heard)))
        return scores

    def _rated(self, heard: Sequence[Text]) -> Evaluation:
        cases: list[dict[str, str | float]] = [
            {"audio": x.name, "truth": _shown(x.text), "heard": _shown(text), "edits": edits(x.text, text)}
            for x, text in zip(self._utterances, heard, strict=True)
        ]
        return Evaluation(self._scores(heard), self._baseline, cases=cases, badness=lambda case: case["edits"])
