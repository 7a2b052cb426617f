"""What the command line can do with a config, besides training: eval, predict, score, export, pack and preview."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten, with_overrides
from jaxtrain.config.migrations import keep_old_behaviour
from jaxtrain.data.images import picture_file, write_picture
from jaxtrain.data.tables import write_records
from jaxtrain.engine.build import completed, make_task
from jaxtrain.engine.epochs import make_loader
from jaxtrain.engine.hooks.evaluate import describe, mark_training_data
from jaxtrain.engine.initialize import load_variables, trained_otherwise
from jaxtrain.engine.out_of_memory import explained_exhaustion
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.task import Evaluation, Pictures, Request, Task
from jaxtrain.errors import UsageError, some
from jaxtrain.patterns import matches
from jaxtrain.storage.fingerprint import fingerprint
from jaxtrain.storage.outputs import Output
from jaxtrain.storage.run_folder import FORMAT_VERSION, strict_json, write_json
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import serialise, to_torch

log = logging.getLogger(__name__)
Function = TypeVar("Function", bound=Callable[..., Any])
# The keys that say which data a model has seen.
_SPLIT_RULES = ("data.val_share", "data.test_share", "data.split_version")
_TRAINING_DATA = ("data.root", "data.fingerprint", "data.train_split", *_SPLIT_RULES)


def _for_weights(config: ConfigDict, weights: Weights) -> tuple[Task, ConfigDict]:
    task, config = completed(config, weights.settings)
    if changed := trained_otherwise(task, config, weights):
        raise UsageError(f"{changed} Its results would be wrong, so give the same values.")
    return task, config


def _with_trained_on(config: ConfigDict, trained: Mapping[str, Any]) -> ConfigDict:
    """Sets `data.trained_on`, from the settings of the run that made the weights."""
    root, trained_root = config.data.root, trained.get("data.root")
    if not root:
        return config
    same_data = bool(trained_root) and (
        Path(root).expanduser().resolve() == Path(str(trained_root)).expanduser().resolve()
        or (bool(trained["data.fingerprint"]) and fingerprint(root) == trained["data.fingerprint"])
    )
    config = keep_old_behaviour(config, trained) if same_data else config
    return with_overrides(config, {"data.trained_on": same_data})


def _marked(evaluation: Evaluation, config: ConfigDict, trained: Mapping[str, Any]) -> Evaluation:
    """Also marks data that is divided otherwise than in training, whose held-out part may have been trained on."""
    given = flatten(config)
    divided_otherwise = any(given[key] != trained[key] for key in _SPLIT_RULES if key in given and key in trained)
    if config.data.root and (divided_otherwise or config.data.split == trained.get("data.train_split")):
        evaluation = replace(evaluation, on_training_data=True)
    return mark_training_data(evaluation, config.data)


def evaluate(config: ConfigDict, weights: Weights, output: Output | None) -> None:
    with output.staged() if output else nullcontext() as file:
        trained = weights.settings()
        task, config = _for_weights(_with_trained_on(config, trained), weights)
        evaluator = _supported(task.evaluator, "eval")()
        variables, origin = load_variables(task, weights)
        with explained_exhaustion(task, config):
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
        task, config = _for_weights(config, weights)
        with explained_exhaustion(task, config):
            request = Request(source, mask, folder, output, absent)
            _supported(task.predict, "predict")(load_variables(task, weights)[0], request)
    _announce(output)


def score(config: ConfigDict, run: Weights | None, predictions: Path, output: Output | None) -> None:
    """Scores saved predictions. With the `run` that made them, it knows which data that was trained on."""
    with output.staged() if output else nullcontext() as file:
        trained = run.settings() if run else {}
        config = _with_trained_on(config, trained)
        if (task := make_task(config)).score_needs_from_data:
            task, config = completed(config)
        evaluation = _marked(_supported(task.score, "score")(predictions), config, trained)
        _report(evaluation, file, {"predictions": str(predictions), "config": config.to_dict()})
    _announce(output)


def export(config: ConfigDict, weights: Weights, output: Output) -> None:
    if output.path.suffix != ".safetensors":
        raise UsageError(f"--output={output.path} must name a .safetensors file.")
    with output.staged() as file:
        task, config = _for_weights(config, weights)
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
    """The config in it names the data that the weights were trained on, whatever this command's config says."""
    trained, given = {"data.root": ""} | weights.settings(), flatten(config)
    config = with_overrides(config, {key: trained[key] for key in _TRAINING_DATA if key in trained and key in given})
    metadata = {"producer": "jaxtrain", "format_version": str(FORMAT_VERSION)}
    return metadata | {"weights": origin, "config": strict_json(config.to_dict())}


def pack(config: ConfigDict, output: Output) -> None:
    if not config.data.root:
        raise UsageError("--mode=pack needs --config.data.root.")
    with output.staged() as folder:
        _supported(make_task(config).pack, "pack")(folder)
    log.info("Wrote %s. Use it as --config.data.root.", output.path)


def preview(config: ConfigDict, output: Output) -> None:
    with output.staged() as folder:
        task, config = completed(config)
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
        context = {"baseline": evaluation.baseline, "on_training_data": bool(evaluation.on_training_data)}
        write_json(output, {**evaluation.scores, **context, **evaluation.details, **settings})
        if evaluation.cases:
            write_records(output.with_name(f"{output.stem}_cases.csv"), evaluation.cases)
