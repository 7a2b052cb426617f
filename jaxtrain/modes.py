"""What the command line can do with a config, besides training: eval, predict, score, export, pack and preview."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
from ml_collections import ConfigDict

from jaxtrain.data.images import picture_file, write_picture
from jaxtrain.data.tables import write_records
from jaxtrain.engine import seen_data
from jaxtrain.engine.build import build, make_loader, unresolved_task
from jaxtrain.engine.hooks.evaluate import describe
from jaxtrain.engine.initialize import build_for_weights, load_variables
from jaxtrain.engine.out_of_memory import explain_oom
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation, Pictures, Request
from jaxtrain.errors import UsageError, some
from jaxtrain.patterns import matches
from jaxtrain.storage.fingerprint import PACKED_FROM, file_samples
from jaxtrain.storage.outputs import Output
from jaxtrain.storage.run_folder import FORMAT_VERSION, strict_json, write_json
from jaxtrain.weights.files import serialise
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import to_torch

log = logging.getLogger(__name__)
Function = TypeVar("Function", bound=Callable[..., Any])


def _marked(evaluation: Evaluation, config: ConfigDict, trained: Mapping[str, Any]) -> Evaluation:
    """Without the config of the run behind the scores, it is unknown whether their data was trained on."""
    if config.data.root and not trained:
        log.info("These scores come from no known run, so nothing says whether this data was trained on.")
        return replace(evaluation, on_training_data=None)
    return seen_data.mark_training_data(evaluation, config.data)


def evaluate(config: ConfigDict, weights: Weights, output: Output | None) -> None:
    with output.staged() if output else nullcontext() as file:
        trained = weights.settings()
        task, config = build_for_weights(seen_data.for_evaluating(config, trained), weights)
        evaluator = _supported(task.evaluator, "eval")()
        variables, origin = load_variables(task, weights)
        with explain_oom(task, config):
            evaluation = _marked(evaluator(variables), config, trained)
        if multihost.is_first():
            _report(evaluation, file, {"weights": origin, "config": config.to_dict()})
        if file:
            _write_pictures(file.with_name(f"{file.stem}_pictures"), evaluation.pictures)
    _announce(output)


def predict(
    config: ConfigDict, weights: Weights, output: Output, source: Path | None, mask: Path | None, absent: str
) -> None:
    with output.staged() as folder:
        config = config if source else seen_data.for_evaluating(config, weights.settings())
        task, config = build_for_weights(config, weights)
        with explain_oom(task, config):
            request = Request(source, mask, folder, output, absent)
            _supported(task.predict, "predict")(load_variables(task, weights)[0], request)
    _announce(output)


def score(config: ConfigDict, run: Weights | None, predictions: Path, output: Output | None) -> None:
    """Scores saved predictions. With the `run` that made them, it knows which data that was trained on."""
    with output.staged() if output else nullcontext() as file:
        trained = run.settings() if run else {}
        config = seen_data.for_evaluating(config, trained)
        if (task := unresolved_task(config)).score_needs_from_data:
            task, config = build(config)
        evaluation = _marked(_supported(task.score, "score")(predictions), config, trained)
        _report(evaluation, file, {"predictions": str(predictions), "config": config.to_dict()})
    _announce(output)


def export(config: ConfigDict, weights: Weights, output: Output) -> None:
    if output.path.suffix != ".safetensors":
        raise UsageError(f"--output={output.path} must name a .safetensors file.")
    with output.staged() as file:
        task, config = build_for_weights(config, weights)
        variables, origin = load_variables(task, weights)
        tensors = to_torch(variables)
        if not (chosen := {name: x for name, x in tensors.items() if matches(name, config.export.tensors)}):
            raise UsageError(f"export.tensors={config.export.tensors} matches none of the tensors: {some(tensors)}.")
        file.write_bytes(serialise(chosen, _export_metadata(config, weights, origin)))
        for name, (function, arguments) in (task.programs(variables) if len(chosen) == len(tensors) else {}).items():
            program = jax.export.export(jax.jit(function), platforms=config.export.platforms or None)(*arguments)
            (beside := file.with_suffix(f".{name}.stablehlo")).write_bytes(program.serialize())
            log.info("Exported %s, for %s.", beside.name, " and ".join(program.platforms))
    _announce(output)


def _export_metadata(config: ConfigDict, weights: Weights, origin: str) -> dict[str, str]:
    config = seen_data.for_exporting(config, weights.settings())
    metadata = {"producer": "jaxtrain", "format_version": str(FORMAT_VERSION)}
    return metadata | {"weights": origin, "config": strict_json(config.to_dict())}


def pack(config: ConfigDict, output: Output) -> None:
    if not config.data.root:
        raise UsageError("--mode=pack needs --config.data.root.")
    with output.staged() as folder:
        _supported(unresolved_task(config).pack, "pack")(folder)
        (folder / PACKED_FROM).write_text(file_samples(config.data.root), encoding="utf-8")
    log.info("Wrote %s. Use it as --config.data.root.", output.path)


def preview(config: ConfigDict, output: Output) -> None:
    with output.staged() as folder:
        task, config = build(config)
        draw = _supported(task.preview, "preview")
        with closing(make_loader(task, config).batches()) as batches:
            _write_pictures(folder, draw(next(batches).arrays))
    _announce(output)


def _announce(output: Output | None) -> None:
    if output:
        log.info("Wrote %s.", output.path)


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
        context = {"baseline": evaluation.baseline, "on_training_data": evaluation.on_training_data}
        write_json(output, {**evaluation.scores, **context, **evaluation.details, **settings})
        if evaluation.cases:
            write_records(output.with_name(f"{output.stem}_cases.csv"), evaluation.cases)
