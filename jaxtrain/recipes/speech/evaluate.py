"""Computes the error rates of a model, or of saved transcripts, on the held-out split."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mode

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxtrain.data.ragged import pad_batch, round_up_to_bucket
from jaxtrain.data.text import read_json_lines
from jaxtrain.engine.parallel.spread import spread_shares
from jaxtrain.engine.task import Case, Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.speech.corpus import detect_unit, list_split, require_unit
from jaxtrain.recipes.speech.inference import Transcriber
from jaxtrain.recipes.speech.losses import ctc_losses, min_ctc_frames
from jaxtrain.recipes.speech.manifests import ManifestLine, Text
from jaxtrain.recipes.speech.metrics import edit_distance, error_rate
from jaxtrain.recipes.speech.predict import TRANSCRIPTS_FILE
from jaxtrain.trees import Variables

_compiled_ctc_losses = jax.jit(ctc_losses, static_argnames="blank")


def _to_string(text: Text) -> str:
    return text if isinstance(text, str) else " ".join(text)


class Evaluator:
    """The evaluator of the held-out split. Its baseline always answers with the most common text.

    `CER` is over characters or labels, whichever the texts consist of. Only characters also get a `WER`.
    """

    def __init__(self, config: ConfigDict, transcriber: Transcriber):
        self._config = config
        self._transcriber = transcriber
        self._utterances = list_split(config.data, config.data.split)
        unit = config.data.unit or detect_unit(self._utterances)
        require_unit(unit, self._utterances)
        self._has_characters = unit == "character"
        self._references = [utterance.text for utterance in self._utterances]
        if not any(self._references):
            raise NothingToScore(f"The split {config.data.split!r} of {config.data.root} has no transcripts.")
        common_labels = mode(tuple(text) for text in self._references)
        common_text: Text = "".join(common_labels) if self._has_characters else list(common_labels)
        self._baseline = self._error_rates([common_text] * len(self._references)).get(config.test.metric)

    def check_audio(self) -> None:
        """Reads every file, since one that is damaged past its header would end a run at its first evaluation."""
        for utterance in self._utterances:
            utterance.read(self._config.features.rate)

    def __call__(self, variables: Variables) -> Evaluation:
        rate = self._config.features.rate

        def transcribe(variables: Variables, indices: Sequence[int]) -> Iterator[tuple[int, tuple]]:
            recordings = ((index, self._utterances[index].read(rate)) for index in indices)
            for index, log_probabilities in self._transcriber.log_probabilities(variables, recordings):
                hypothesis, _ = self._transcriber.decode(log_probabilities)
                yield index, (hypothesis, self._ctc_loss(self._references[index], log_probabilities))

        hypotheses, losses = zip(*spread_shares(transcribe, variables, len(self._utterances)), strict=True)

        evaluation = self._score(hypotheses)
        defined_losses = [loss for loss in losses if loss is not None]
        evaluation.scores["loss"] = float(np.mean(defined_losses)) if defined_losses else np.nan
        return evaluation

    def score_file(self, path: Path) -> Evaluation:
        if path.is_dir():
            path = path / TRANSCRIPTS_FILE
        lines = (ManifestLine.parse(where, entry) for where, entry in read_json_lines(path))
        transcripts = {line.name: line.text for line in lines}
        hypotheses = []
        for utterance in self._utterances:
            if utterance.name not in transcripts:
                raise UsageError(
                    f"{path} has no transcript of {utterance.name}, which data.split={self._config.data.split} has."
                )
            hypotheses.append(self._convert_to_unit(transcripts[utterance.name]))
        return self._score(hypotheses)

    def _convert_to_unit(self, text: Text) -> Text:
        """Returns a saved transcript as a string or as a list of labels, whichever the references are."""
        if self._has_characters:
            return "".join(text)
        return text.split() if isinstance(text, str) else text

    def _ctc_loss(self, reference: Text, log_probabilities: np.ndarray) -> float | None:
        """Returns the reference's loss, or None if it has an unknown label or needs more frames than there are."""
        vocabulary = self._transcriber.vocabulary
        if vocabulary.unknown_labels(reference):
            return None
        labels = np.array(vocabulary.encode(reference), np.int32)
        frame_count = len(log_probabilities)
        if frame_count < min_ctc_frames(labels, np.array(len(labels))):
            return None
        # Frames and labels are padded to one coarse bucket, so that few shapes compile.
        size = round_up_to_bucket(frame_count, 4 * self._config.data.least_frames)
        losses = _compiled_ctc_losses(
            logits=pad_batch(log_probabilities, size)[None],
            lengths=np.array([frame_count]),
            labels=pad_batch(labels, size)[None],
            label_counts=np.array([len(labels)]),
            blank=vocabulary.blank,
        )
        return losses.item()

    def _error_rates(self, hypotheses: Sequence[Text]) -> dict[str, float]:
        scores = {"CER": error_rate(self._references, hypotheses)}
        if self._has_characters:
            reference_words = [_to_string(text).split() for text in self._references]
            hypothesis_words = [_to_string(text).split() for text in hypotheses]
            scores["WER"] = error_rate(reference_words, hypothesis_words)
        return scores

    def _score(self, hypotheses: Sequence[Text]) -> Evaluation:
        cases: list[Case] = [
            {
                "audio": utterance.name,
                "truth": _to_string(utterance.text),
                "heard": _to_string(hypothesis),
                "edits": edit_distance(utterance.text, hypothesis),
            }
            for utterance, hypothesis in zip(self._utterances, hypotheses, strict=True)
        ]
        scores = self._error_rates(hypotheses)
        return Evaluation(
            scores,
            self._baseline,
            baseline_method="always predicting the most common text",
            cases=cases,
            badness=lambda case: case["edits"],
        )
