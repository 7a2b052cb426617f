"""Answering a file of questions, or a split."""

from typing import Any

from ml_collections import ConfigDict
from tqdm import tqdm

from jaxtrain.data.text import write_lines
from jaxtrain.engine.task import Request
from jaxtrain.recipes.reader.corpus import read_file
from jaxtrain.recipes.reader.data import list_split
from jaxtrain.recipes.reader.evaluate import FILE
from jaxtrain.recipes.reader.inference import Answer, Extractor
from jaxtrain.storage.run_folder import write_json
from jaxtrain.trees import Variables

_SPANS = "answers.jsonl"


def _described(answer: Answer) -> dict[str, Any]:
    start, end = answer.row.characters(answer.start, answer.end)
    return {
        "text": answer.text,
        "score": round(answer.score, 5),
        "passage": answer.row.passage.id,
        "start": start,
        "end": end,
    }


def predict(config: ConfigDict, extractor: Extractor, variables: Variables, request: Request) -> None:
    request.refuse_mask()
    request.destination.require_free([FILE, _SPANS])
    corpus = read_file(config.data, request.input) if request.input else list_split(config.data, config.data.split)
    readings = tqdm(
        extractor(variables, corpus, corpus.questions), total=len(corpus.questions), unit="question", disable=None
    )
    lines: list[dict[str, Any]] = [
        {"id": x.question.id, "question": x.question.text, "spans": list(map(_described, x.best))} for x in readings
    ]
    write_lines(request.output / _SPANS, lines)
    write_json(request.output / FILE, {line["id"]: line["spans"][0]["text"] if line["spans"] else "" for line in lines})
