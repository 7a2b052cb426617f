"""What the command line can do with a config, besides training: eval, predict, score, export, pack and preview."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import jax
from ml_collections import ConfigDict

from jaxtrain.data.images import picture_file, write_picture
from jaxtrain.data.tables import write_records
from jaxtrain.engine import processes
from jaxtrain.engine.epochs import make_loader
from jaxtrain.engine.hooks.evaluate import describe
from jaxtrain.engine.memory import explained_exhaustion
from jaxtrain.engine.run_folder import FORMAT_VERSION, strict_json, write_json
from jaxtrain.engine.task import Evaluation, Pictures, Request, Task
from jaxtrain.errors import UsageError, some
from jaxtrain.nn.weights import serialise, to_torch
from jaxtrain.paths import write_atomically
from jaxtrain.tasks import completed, make_task
from jaxtrain.training import load_variables, trained_otherwise
from jaxtrain.trees import matches
from jaxtrain.weights import Weights

log = logging.getLogger(__name__)
Function = TypeVar("Function", bound=Callable[..., Any])


def _for_weights(config: ConfigDict, weights: Weights) -> tuple[Task, ConfigDict]:
    task, config = completed(config, weights.settings)
    if changed := trained_otherwise(task, config, weights):
        raise UsageError(f"{changed} Its results would be wrong, so give the same values.")
    return task, config


def evaluate(config: ConfigDict, weights: Weights, output: Path | None) -> None:
    task, config = _for_weights(config, weights)
    evaluator = _supported(task.evaluator, "eval")()
    variables, origin = load_variables(task, weights)
    with explained_exhaustion(task, config):
        evaluation = evaluator(variables)
    if not processes.is_first():
        return
    _report(evaluation, output, {"weights": origin, "config": config.to_dict()})
    if output:
        _write_pictures(output.with_name(f"{output.stem}_pictures"), evaluation.pictures)


def predict(config: ConfigDict, weights: Weights, request: Request) -> None:
    task, config = _for_weights(config, weights)
    with explained_exhaustion(task, config):
        _supported(task.predict, "predict")(load_variables(task, weights)[0], request)
    log.info("Wrote %s.", request.output)


def score(config: ConfigDict, predictions: Path, output: Path | None) -> None:
    if (task := make_task(config)).score_needs_from_data:
        task, config = completed(config)
    evaluation = _supported(task.score, "score")(predictions)
    _report(evaluation, output, {"predictions": str(predictions), "config": config.to_dict()})


def export(config: ConfigDict, weights: Weights, output: Path) -> None:
    if output.suffix != ".safetensors":
        raise UsageError(f"--output={output} must name a .safetensors file.")
    task, config = _for_weights(config, weights)
    variables, origin = load_variables(task, weights)
    metadata = {"producer": "jaxtrain", "format_version": str(FORMAT_VERSION)}
    metadata |= {"weights": origin, "config": strict_json(config.to_dict())}
    tensors = to_torch(variables)
    if not (chosen := {name: x for name, x in tensors.items() if matches(name, config.export.tensors)}):
        raise UsageError(f"export.tensors={config.export.tensors} matches none of the tensors: {some(tensors)}.")
    write_atomically(output, serialise(chosen, metadata))
    log.info("Wrote %s.", output)
    for name, (function, arguments) in (task.programs(variables) if len(chosen) == len(tensors) else {}).items():
        program = jax.export.export(jax.jit(function), platforms=config.export.platforms or None)(*arguments)
        write_atomically(file := output.with_suffix(f".{name}.stablehlo"), bytes(program.serialize()))
        log.info("Wrote %s, for %s.", file, " and ".join(program.platforms))


def pack(config: ConfigDict, output: Path) -> None:
    if not config.data.root:
        raise UsageError("--mode=pack needs --config.data.root.")
    _supported(make_task(config).pack, "pack")(output)
    log.info("Wrote %s. Use it as --config.data.root.", output)


def preview(config: ConfigDict, output: Path) -> None:
    task, config = completed(config)
    draw = _supported(task.preview, "preview")
    with closing(make_loader(task, config).batches()) as batches:
        _write_pictures(output, draw(next(batches).arrays))
    log.info("Wrote %s.", output)


def _write_pictures(folder: Path, pictures: Pictures) -> None:
    for name, picture in pictures.items():
        write_picture(picture_file(folder, name, picture), picture)


def _supported(function: Function | None, mode: str) -> Function:
    if function is None:
        raise UsageError(f"This recipe has no --mode={mode}.")
    return function


def _report(evaluation: Evaluation, output: Path | None, settings: dict[str, Any]) -> None:
    print(describe(evaluation))
    if output:
        write_json(output, {**evaluation.scores, "baseline": evaluation.baseline, **evaluation.details, **settings})
        if evaluation.cases:
            write_records(output.with_name(f"{output.stem}_cases.csv"), evaluation.cases)
        log.info("Wrote %s.", output)
