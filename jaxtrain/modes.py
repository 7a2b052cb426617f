"""The command line's modes besides training: eval, predict, label, score, export, pack and preview."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.data.images import picture_file, write_picture
from jaxtrain.data.tables import write_records
from jaxtrain.engine import seen_data
from jaxtrain.engine.build import build, make_loader, unresolved_task
from jaxtrain.engine.hooks.evaluate import describe_evaluation
from jaxtrain.engine.initialize import build_for_weights, load_for_inference, load_variables
from jaxtrain.engine.out_of_memory import explain_oom
from jaxtrain.engine.parallel import multihost
from jaxtrain.engine.step.precision import use_matmul_precision
from jaxtrain.engine.task import Evaluation, Pictures, Program, PromptFlags, Request, Teacher
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.patterns import matches
from jaxtrain.storage.fingerprint import PACKED_FROM, file_samples
from jaxtrain.storage.outputs import Output, require_writable
from jaxtrain.storage.run_folder import FORMAT_VERSION, RunFolder, strict_json, write_json
from jaxtrain.weights.files import to_safetensors
from jaxtrain.weights.selection import Weights
from jaxtrain.weights.torch_layout import to_torch

log = logging.getLogger(__name__)
Function = TypeVar("Function", bound=Callable[..., Any])


def evaluate(config: ConfigDict, weights: Weights | None, output: Output | None) -> None:
    """Scores the weights on `data.split`, prints the scores, and writes them to `output` if there is one."""
    with output.staged() if output else nullcontext() as file:
        evaluation, provenance = score_weights(config, weights)
        if multihost.is_first_process():
            _report_scores(evaluation, file, provenance)
        if file:
            _write_pictures(file.with_name(f"{file.stem}_pictures"), evaluation.pictures)
    _announce(output)


def score_weights(config: ConfigDict, weights: Weights | None) -> tuple[Evaluation, dict[str, Any]]:
    """Returns the evaluation on `data.split`, and the weights and the config that it is of."""
    trained_with = _settings_of(weights)
    task, config = build_for_weights(seen_data.for_evaluating(config, trained_with), weights)
    open_evaluator = _require_mode(task.evaluator, "eval")
    evaluator = open_evaluator()
    with explain_oom(task, config), use_matmul_precision(config.precision):
        variables, origin = load_for_inference(task, weights)
        evaluation = _mark_training_data(evaluator(variables), config, trained_with)
    return evaluation, {"weights": origin, "config": config.to_dict()}


def predict(
    config: ConfigDict,
    weights: Weights | None,
    output: Output,
    source: Path | None,
    mask: Path | None,
    prompts: PromptFlags,
) -> None:
    """Runs inference on `source`, or on `data.split` if there is none."""
    with output.staged() as folder:
        config = config if source else seen_data.for_evaluating(config, _settings_of(weights))
        task, config = build_for_weights(config, weights)
        with explain_oom(task, config), use_matmul_precision(config.precision):
            request = Request(source, mask, folder, output, prompts)
            run_inference = _require_mode(task.predict, "predict")
            variables, _ = load_for_inference(task, weights)
            run_inference(variables, request)
    _announce(output)


def label(
    config: ConfigDict, weights: Weights | None, output: Output, source: Path, mask: Path | None, prompts: PromptFlags
) -> None:
    """Lets the model label `source`, as training data."""
    task, config = build_for_weights(config, weights)
    write_labels = _require_mode(task.predict.label if isinstance(task.predict, Teacher) else None, "label")
    require_writable("--output", output.path)
    with explain_oom(task, config), use_matmul_precision(config.precision):
        variables, origin = load_for_inference(task, weights)
        write_labels(variables, Request(source, mask, output.path, output, prompts), origin)


def score(config: ConfigDict, run: Weights | None, predictions: Path, output: Output | None) -> None:
    """Scores saved predictions. The `run` that made them, if known, says whether this data was trained on."""
    with output.staged() if output else nullcontext() as file:
        trained_with = _settings_of(run)
        config = seen_data.for_evaluating(config, trained_with)
        task = unresolved_task(config)
        if task.score_needs_from_data:
            task, config = build(config)
        score_predictions = _require_mode(task.score, "score")
        evaluation = _mark_training_data(score_predictions(predictions), config, trained_with)
        _report_scores(evaluation, file, {"predictions": str(predictions), "config": config.to_dict()})
    _announce(output)


def export(config: ConfigDict, weights: Weights | None, output: Output) -> None:
    """Writes the weights as safetensors in PyTorch's layout and, beside them, the task's programs as StableHLO."""
    if output.path.suffix != ".safetensors":
        raise UsageError(f"--output={output.path} must name a .safetensors file.")
    with output.staged() as file:
        task, config = build_for_weights(config, weights)
        variables, origin = load_variables(task, weights)
        tensors = to_torch(variables)
        chosen = {name: tensor for name, tensor in tensors.items() if matches(name, config.export.tensors)}
        if not chosen:
            raise UsageError(
                f"export.tensors={config.export.tensors} matches none of the tensors: {join_first_few(tensors)}."
            )
        file.write_bytes(to_safetensors(chosen, _export_metadata(config, weights, origin)))
        if len(chosen) == len(tensors):  # A program would contain the weights that were left out.
            with use_matmul_precision(config.precision):
                for name, program in task.programs(variables).items():
                    _export_program(program, file.with_suffix(f".{name}.stablehlo"), config.export.platforms)
    _announce(output)


def _export_program(program: Program, file: Path, platforms: list[str]) -> None:
    function, arguments = program
    exported = jax.export.export(jax.jit(function), platforms=platforms or None)(*arguments)
    file.write_bytes(exported.serialize())
    log.info("Exported %s, for %s.", file.name, " and ".join(exported.platforms))


def _export_metadata(config: ConfigDict, weights: Weights | None, origin: str) -> dict[str, str]:
    config = seen_data.for_exporting(config, _settings_of(weights))
    return {
        "producer": "jaxtrain",
        "format_version": str(FORMAT_VERSION),
        "weights": origin,
        "config": strict_json(config.to_dict()),
    }


def pack(config: ConfigDict, output: Output) -> None:
    """Rewrites the data in `data.root` as a few large files."""
    if not config.data.root:
        raise UsageError("--mode=pack needs --config.data.root.")
    with output.staged() as folder:
        pack_into = _require_mode(unresolved_task(config).pack, "pack")
        pack_into(folder)
        (folder / PACKED_FROM).write_text(file_samples(config.data.root), encoding="utf-8")
    log.info("Wrote %s. Use it as --config.data.root.", output.path)


def preview(config: ConfigDict, output: Output) -> None:
    """Draws the first training batch as the network will receive it."""
    with output.staged() as folder:
        task, config = build(config)
        draw = _require_mode(task.preview, "preview")
        with closing(make_loader(task, config).batches()) as batches:
            _write_pictures(folder, draw(next(batches).arrays))
    _announce(output)


def paths_named_in(config: ConfigDict) -> list[Path]:
    """Returns `data.root`, and the local files and run folders that other settings name."""
    paths = []
    for value in flatten(config).values():
        with suppress(OSError, ValueError, RuntimeError):  # Most settings are not paths at all.
            if isinstance(value, str) and value:
                path = Path(value).expanduser()
                if path.is_file() or RunFolder(path).config_file.is_file():
                    paths.append(path)
    if config.data.root:
        paths.append(Path(config.data.root).expanduser())
    return paths


def _settings_of(weights: Weights | None) -> dict[str, Any]:
    """Returns the config that the weights were trained with. None stands for the task's published weights."""
    return weights.settings() if weights else {}


def _require_mode(function: Function | None, mode: str) -> Function:
    """Returns the task's function for a mode, and refuses the mode if the task has none."""
    if function is None:
        raise UsageError(f"This recipe has no --mode={mode}.")
    return function


def _mark_training_data(evaluation: Evaluation, config: ConfigDict, trained_with: Mapping[str, Any]) -> Evaluation:
    """Sets `on_training_data`. It is None, for unknown, without the settings of the run behind the scores."""
    if config.data.root and not trained_with:
        log.info("These scores come from no known run, so nothing says whether this data was trained on.")
        return replace(evaluation, on_training_data=None)
    return seen_data.mark_training_data(evaluation, config.data)


def _report_scores(evaluation: Evaluation, file: Path | None, provenance: dict[str, Any]) -> None:
    print(describe_evaluation(evaluation))
    if file:
        context = {"baseline": evaluation.baseline, "on_training_data": evaluation.on_training_data}
        write_json(file, {**evaluation.scores, **context, **evaluation.details, **provenance})
        if evaluation.cases:
            write_records(file.with_name(f"{file.stem}_cases.csv"), evaluation.cases)


def _write_pictures(folder: Path, pictures: Pictures) -> None:
    for name, picture in pictures.items():
        write_picture(picture_file(folder, name, picture), picture)


def _announce(output: Output | None) -> None:
    if output:
        log.info("Wrote %s.", output.path)
