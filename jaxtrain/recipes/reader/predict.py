"""Answers a file of questions, or a split."""

from typing import Any

from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.text import write_json_lines
from jaxtrain.engine.task import Request
from jaxtrain.recipes.reader.data import load_split
from jaxtrain.recipes.reader.formats import read_corpus
from jaxtrain.recipes.reader.inference import ScoredSpan, SpanPredictor
from jaxtrain.storage.run_folder import write_json
from jaxtrain.trees import Variables

PREDICTIONS_FILE = "predictions.json"
_SPANS_FILE = "answers.jsonl"


def predict(config: ConfigDict, predictor: SpanPredictor, variables: Variables, request: Request) -> None:
    """Writes each question's answer in SQuAD's format to `predictions.json`, and its best spans to `answers.jsonl`."""
    request.refuse_mask()
    request.destination.require_free([PREDICTIONS_FILE, _SPANS_FILE])
    corpus = read_corpus(config.data, request.input) if request.input else load_split(config.data, config.data.split)
    predictions = predictor(variables, corpus, corpus.questions)
    lines = []
    answers = {}
    for question, best_spans, _ in tqdm(predictions, total=len(corpus.questions), unit="question", disable=None):
        spans = [_describe_span(span) for span in best_spans]
        lines.append({"id": question.id, "question": question.text, "spans": spans})
        answers[question.id] = best_spans[0].text if best_spans else ""
    write_json_lines(request.output / _SPANS_FILE, lines)
    write_json(request.output / PREDICTIONS_FILE, answers)


def _describe_span(span: ScoredSpan) -> dict[str, Any]:
    start, end = span.row.character_range(span.start, span.end)
    return {
        "text": span.text,
        "score": round(span.score, 5),
        "passage": span.row.passage.id,
        "start": start,
        "end": end,
    }
