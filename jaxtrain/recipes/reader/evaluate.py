"""Scores a reader, or saved answers, on the held-out split."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from scipy.special import logsumexp

from jaxtrain.data.splits import WHOLE
from jaxtrain.data.text import read_json
from jaxtrain.engine.parallel.spread import spread_shares
from jaxtrain.engine.task import Case, Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.reader.data import load_split
from jaxtrain.recipes.reader.inference import Prediction, SpanPredictor
from jaxtrain.recipes.reader.metrics import answer_scores
from jaxtrain.recipes.reader.predict import PREDICTIONS_FILE
from jaxtrain.recipes.reader.questions import Question
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
METRICS = ("exact_match", "F1", "passage_match", "loss")
_BASELINE_WORDS = 3


class Evaluator:
    """The evaluator of a split. Scores are fractions, and the baseline answers with the first passage's first words."""

    def __init__(self, config: ConfigDict, predictor: SpanPredictor, split: str = ""):
        split = split or config.data.split
        self._config = config
        self._predictor = predictor
        self._corpus = load_split(config.data, split)
        self._questions = self._corpus.questions
        self._normalisation = config.test.normalisation or self._corpus.normalisation
        if not any(question.answers for question in self._questions):
            raise NothingToScore(f"The split {split!r} of {config.data.root} has no {config.data.answers_key}.")
        baseline_cases = [self._make_case(question, self._baseline_answer(question)) for question in self._questions]
        self._baseline = _mean_answer_scores(baseline_cases).get(config.test.metric)

    def __call__(self, variables: Variables) -> Evaluation:
        def answer(variables: Variables, indices: Sequence[int]) -> Iterator[tuple[int, Case]]:
            predictions = self._predictor(variables, self._corpus, [self._questions[index] for index in indices])
            for index, prediction in zip(indices, predictions, strict=True):
                text = prediction.best_spans[0].text if prediction.best_spans else ""
                yield index, self._make_case(prediction.question, text) | _span_details(prediction)

        cases = spread_shares(answer, variables, len(self._questions))

        evaluation = self._summarise(cases)
        losses = [case["loss"] for case in cases if case["loss"] != ""]
        evaluation.scores["passage_match"] = float(np.mean([case["passage_match"] for case in cases]))
        evaluation.scores["loss"] = float(np.mean(losses)) if losses else np.nan
        evaluation.scores["answerable"] = len(losses) / len(cases)
        evaluation.details["answerable_questions"] = len(losses)
        return evaluation

    def score_file(self, path: Path) -> Evaluation:
        """Scores a file of answers. If the split is `val` and the file answers other questions too, it scores `all`."""
        if path.is_dir():
            path = path / PREDICTIONS_FILE
        answers = read_json(path)
        if not (isinstance(answers, dict) and all(isinstance(answer, str) for answer in answers.values())):
            raise UsageError(f"{path} must map each question's id to its answer, as SQuAD's predictions do.")
        data = self._config.data
        other_ids = answers.keys() - {question.id for question in self._questions}
        if data.root and data.split == "val" and other_ids:
            return Evaluator(self._config, self._predictor, WHOLE)._score_answers(answers, path)
        return self._score_answers(answers, path)

    def _score_answers(self, answers: dict[str, str], path: Path) -> Evaluation:
        missing_ids = [question.id for question in self._questions if question.id not in answers]
        if len(missing_ids) == len(self._questions):
            raise UsageError(
                f"{path} answers none of the questions of data.split={self._config.data.split}, such as "
                f"{missing_ids[0]!r}."
            )
        if missing_ids:
            log.warning("%s lacks %d answers, which count as wrong.", path, len(missing_ids))
        return self._summarise([self._make_case(question, answers.get(question.id)) for question in self._questions])

    def _baseline_answer(self, question: Question) -> str:
        if not question.retrieved:
            return ""
        words = self._corpus.get_passage(question.retrieved[0]).text.split()
        return " ".join(words[:_BASELINE_WORDS])

    def _make_case(self, question: Question, answer: str | None) -> Case:
        """Returns a question's row of the CSV file. A missing answer is wrong even if a reference is empty."""
        references = [] if answer is None else question.answers
        return {
            "id": question.id,
            **answer_scores(answer or "", references, self._normalisation),
            "question": question.text,
            "answers": _to_json(question.answers),
            "prediction": answer,
        }

    def _summarise(self, cases: list[Case]) -> Evaluation:
        log.info("Scored %d questions, with the normalisation %r.", len(cases), self._normalisation)
        details = {"questions": len(cases), "normalisation": self._normalisation}
        return Evaluation(
            _mean_answer_scores(cases),
            self._baseline,
            baseline_method="answering with a passage's first three words",
            details=details,
            cases=cases,
        )


def _mean_answer_scores(cases: Sequence[Case]) -> dict[str, float]:
    return {name: float(np.mean([case[name] for case in cases])) for name in ("exact_match", "F1")}


def _span_details(prediction: Prediction) -> Case:
    """Returns the CSV columns on the best span and on the answers' spans. Where there is none, a cell is empty."""
    best = prediction.best_spans[0] if prediction.best_spans else None
    answer_spans = prediction.answer_spans
    answer_passages = list(dict.fromkeys(span.row.passage for span in answer_spans))
    return {
        "probability": math.exp(best.score) if best else 0.0,
        "answer_spans": _to_json([(span.text, round(math.exp(span.score), 6)) for span in answer_spans]),
        "passage_match": 1.0 if best and best.row.spans else 0.0,
        "passage": best.row.passage.id if best else "",
        "title": best.row.passage.title if best else "",
        "answer_passages": _to_json([passage.id for passage in answer_passages]),
        "answer_titles": _to_json([passage.title for passage in answer_passages]),
        "loss": -float(logsumexp([span.score for span in answer_spans])) if answer_spans else "",
    }


def _to_json(values: list[Any]) -> str:
    return json.dumps(values, ensure_ascii=False)
