"""Scoring a reader, or saved answers, on the held-out split."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from scipy.special import logsumexp

from jaxtrain.data.text import read_json
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation
from jaxtrain.errors import NothingToScore, UsageError
from jaxtrain.recipes.reader.corpus import WHOLE, Question
from jaxtrain.recipes.reader.data import list_split
from jaxtrain.recipes.reader.inference import Extractor, Reading
from jaxtrain.recipes.reader.metrics import answer_scores
from jaxtrain.trees import Variables

log = logging.getLogger(__name__)
FILE, METRICS = "predictions.json", ("exact_match", "F1", "passage_match", "loss")
_BASELINE_WORDS = 3


def _listed(values: Any) -> str:
    return json.dumps(values, ensure_ascii=False)


def _details(reading: Reading) -> dict[str, Any]:
    best, right = next(iter(reading.best), None), list(dict.fromkeys(x.row.passage for x in reading.true))
    return {
        "prediction": best.text if best else "",
        "probability": math.exp(best.score) if best else 0.0,
        "answer_spans": _listed([(x.text, round(math.exp(x.score), 6)) for x in reading.true]),
        "passage_match": float(bool(best and best.row.spans)),
        "passage": best.row.passage.id if best else "",
        "title": best.row.passage.title if best else "",
        "answer_passages": _listed([passage.id for passage in right]),
        "answer_titles": _listed([passage.title for passage in right]),
        "loss": -float(logsumexp([x.score for x in reading.true])) if reading.true else "",
    }


class Evaluator:
    """Scores are fractions. The baseline answers with the first words of the first passage."""

    def __init__(self, config: ConfigDict, extractor: Extractor, split: str = ""):
        self._config, self._extractor, split = config, extractor, split or config.data.split
        self._corpus = list_split(config.data, split)
        self._questions, self._normalisation = (
            self._corpus.questions,
            config.test.normalisation or self._corpus.normalisation,
        )
        if not any(question.answers for question in self._questions):
            raise NothingToScore(f"The split {split!r} of {config.data.root} has no {config.data.answers_key}.")
        trivial = self._means([self._case(x, {"prediction": self._first_words(x)}) for x in self._questions])
        self._baseline = trivial.get(config.test.metric)

    def __call__(self, variables: Variables) -> Evaluation:
        places = multihost.share(range(len(self._questions)))
        readings = self._extractor(variables, self._corpus, [self._questions[place] for place in places])
        own = [(place, self._case(x.question, _details(x))) for place, x in zip(places, readings, strict=True)]
        result = self._rated(cases := multihost.gather_in_order(own))
        losses = [case["loss"] for case in cases if case["loss"] != ""]
        result.scores["passage_match"] = float(np.mean([case["passage_match"] for case in cases]))
        result.scores.update(loss=float(np.mean(losses)) if losses else np.nan, answerable=len(losses) / len(cases))
        result.details["answerable_questions"] = len(losses)
        return result

    def score_file(self, path: Path) -> Evaluation:
        """Where `val` is cut from one file, answers to that file's other questions mean that all of it is meant."""
        answers, data = read_json(path := path / FILE if path.is_dir() else path), self._config.data
        if not (isinstance(answers, dict) and all(isinstance(answer, str) for answer in answers.values())):
            raise UsageError(f"{path} must map each question's id to its answer, as SQuAD's predictions do.")
        judge = self
        if data.root and data.split == "val" and answers.keys() - {question.id for question in self._questions}:
            judge = Evaluator(self._config, self._extractor, WHOLE)
        if len(absent := [x.id for x in judge._questions if x.id not in answers]) == len(judge._questions):
            raise UsageError(f"{path} answers none of the questions of data.split={data.split}, such as {absent[0]!r}.")
        if absent:
            log.warning("%s lacks %d answers, which count as wrong.", path, len(absent))
        return judge._rated([judge._case(x, {"prediction": answers.get(x.id)}) for x in judge._questions])

    def _first_words(self, question: Question) -> str:
        return " ".join(
            word for id in question.retrieved[:1] for word in self._corpus.passage(id).text.split()[:_BASELINE_WORDS]
        )

    def _case(self, question: Question, details: dict[str, Any]) -> dict[str, Any]:
        answers = [] if details["prediction"] is None else question.answers
        scores = answer_scores(details["prediction"] or "", answers, self._normalisation)
        return {"id": question.id, **scores, "question": question.text, "answers": _listed(question.answers), **details}

    @staticmethod
    def _means(cases: Sequence[dict[str, Any]]) -> dict[str, float]:
        return {name: float(np.mean([case[name] for case in cases])) for name in METRICS[:2]}

    def _rated(self, cases: list[dict[str, Any]]) -> Evaluation:
        log.info("Scored %d questions, with the normalisation %r.", len(cases), self._normalisation)
        details = {"questions": len(cases), "normalisation": self._normalisation}
        return Evaluation(self._means(cases), self._baseline, details=details, cases=cases)
