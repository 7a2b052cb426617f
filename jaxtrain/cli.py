"""The command line: its flags, and how it ends."""

import logging
import os
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from absl import flags
from ml_collections import ConfigDict

from jaxtrain import runtime
from jaxtrain.config import explain
from jaxtrain.config.loading import config_file, flatten, load_config, with_overrides
from jaxtrain.errors import COMMAND, Failure, Interrupted, UsageError, require_choice
from jaxtrain.paths import as_path, is_remote
from jaxtrain.storage import trust
from jaxtrain.storage.outputs import Output
from jaxtrain.storage.run_folder import RunFolder

_USAGE = """Train a model, or use a trained one.

  {0} --config=vos                                    the quick start
  {0} --config=RECIPE:PRESET,... [--workdir=RUN] [--weights=EARLIER]
  {0} --workdir=RUN                                   resume
  {0} --mode=eval    --workdir=RUN [--output=scores.json]
  {0} --mode=predict --workdir=RUN --input=VIDEO --mask=first.png --output=FOLDER
  {0} --mode=score   --config=CONFIG --input=PREDICTIONS [--output=scores.json]
  {0} --mode=export  --workdir=RUN --output=model.safetensors
  {0} --mode=pack    --config=CONFIG --config.data.root=DATA --output=FOLDER
  {0} --mode=preview --config=CONFIG --output=FOLDER  the first batch, augmented
  {0} --mode=config  --config=CONFIG                  every key, its value and its meaning

Set any key of the config with --config.KEY=VALUE. Under SLURM or Open MPI and on a TPU pod, start the same command in
every process.
"""
_COMMON_FLAGS = ("mode", "config", "workdir", "coordinator", "num_processes", "process_id", "allow_code")
# Each mode's required and optional flags, besides those.
_WEIGHT_FLAGS = ("weights", "checkpoint", "ema")
_MODES = {
    "train": ((), (*_WEIGHT_FLAGS, "overwrite")),
    "eval": ((), (*_WEIGHT_FLAGS, "output", "overwrite")),
    "predict": (("output",), (*_WEIGHT_FLAGS, "input", "mask", "absent", "overwrite")),
    "score": (("input",), ("output", "overwrite")),
    "export": (("output",), (*_WEIGHT_FLAGS, "overwrite")),
    "pack": (("output",), ("overwrite",)),
    "preview": (("output",), ("overwrite",)),
    "config": ((), ()),
}


def _define_flags() -> flags.FlagValues:
    options = flags.FlagValues()
    for name, default, meaning in (
        ("mode", "train", f"One of {', '.join(_MODES)}."),
        ("config", None, "A config file, or the name of a shipped one, and presets: vos:r18_deaott,small."),
        (
            "workdir",
            None,
            "The run folder, or a bucket's address. By default runs/ and the names of the config, presets and data.",
        ),
        ("weights", None, "A run folder, a checkpoint folder or a weights file, to start from or to use."),
        ("checkpoint", "latest", "Which checkpoint of a run folder: latest, best or a step."),
        ("input", None, "What to predict on, or the predictions to score."),
        ("mask", None, "The mask of the first frame, or a folder of masks named after their frames."),
        ("absent", "", "Objects that are not in a frame, as FRAME:ID,FRAME:ID. It corrects a prediction there."),
        ("output", None, "The file or folder to write."),
        ("coordinator", None, "HOST:PORT of process 0, where no launcher says how to find it."),
    ):
        flags.DEFINE_string(name, default, meaning, flag_values=options)
    flags.DEFINE_integer(
        "num_processes", None, "With --coordinator. 1 runs alone under any launcher.", flag_values=options
    )
    flags.DEFINE_integer("process_id", None, "With --coordinator: from 0.", flag_values=options)
    for name, enabled, meaning in (
        ("ema", True, "Use a checkpoint's averaged weights."),
        ("overwrite", False, "Replace output files that jaxtrain did not write. In training, take over the mirror."),
        ("allow_code", False, "Agree to run the code that a saved run's config names, now and later."),
    ):
        flags.DEFINE_boolean(name, enabled, meaning, flag_values=options)
    return options


def _parse(arguments: Sequence[str]) -> tuple[flags.FlagValues, dict[str, str]]:
    """The flags, and the `--config.KEY=VALUE` overrides, which only the loaded config can check."""
    overrides, rest, remaining = {}, [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not (match := re.fullmatch(r"--config\.([^=]+)(?:=(.*))?", argument, re.DOTALL)):
            rest.append(argument)
        elif match[2] is not None:
            overrides[match[1]] = match[2]
        elif remaining and not remaining[0].startswith("--"):
            overrides[match[1]] = remaining.pop(0)
        else:
            raise UsageError(f"{argument} needs a value: {argument}=VALUE.")
    options = _define_flags()
    try:
        _, *stray = options(["jaxtrain", *rest])
    except flags.Error as error:
        raise UsageError(f"{error} (see --help).") from error
    if stray:
        raise UsageError(f"Unexpected argument {stray[0]!r}. Flags are written --name=value (see --help).")

    require_choice("--mode", options.mode, _MODES)
    required, optional = _MODES[options.mode]
    for name in options:
        if name in required and not options[name].value:
            raise UsageError(f"--mode={options.mode} needs --{name}.")
        if options[name].present and name not in (*_COMMON_FLAGS, *required, *optional):
            raise UsageError(f"--{name} has no use with --mode={options.mode}.")
    return options, overrides


def _path(text: str | None) -> Path | None:
    return as_path(text) if text else None


def _config_and_workdir(options: flags.FlagValues, overrides: dict[str, str]) -> tuple[ConfigDict, Path]:
    workdir, weights = _path(options.workdir), _path(options.weights)
    if options.config:
        config = load_config(options.config, overrides)
        source, _, presets = options.config.partition(":")
        data = Path(config.data.root).resolve().name if config.data.root else ""
        return config, workdir or Path("runs", "_".join(filter(None, [Path(source).stem, *presets.split(","), data])))
    if workdir is None and weights and options.mode != "train":
        workdir = RunFolder.of_weights(weights).path
    if workdir is None:
        raise UsageError("Pass --config, such as --config=configs/vos.py, or a run's --workdir (see --help).")
    config = with_overrides(RunFolder(workdir).read_config(), overrides)
    if options.mode != "config":
        trust.check_code(config, workdir, named_by_user=overrides, agreed=options.allow_code)
    return config, workdir


def _dispatch(options: flags.FlagValues, config: ConfigDict, workdir: Path) -> None:
    from jaxtrain import modes  # Only now, so that help and typing mistakes do not wait for JAX.
    from jaxtrain.engine import trainer  # Only now, so that help and typing mistakes do not wait for JAX.
    from jaxtrain.engine.parallel import launch, multihost
    from jaxtrain.weights.selection import Weights, saved_checkpoints

    launch.join(options.coordinator, options.num_processes, options.process_id, training=options.mode == "train")
    if not multihost.is_first():
        logging.getLogger("jaxtrain").setLevel(logging.ERROR)
        if options.mode not in ("train", "eval"):
            return
    weights = Weights(_path(options.weights) or workdir, options.checkpoint, options.ema)
    source, mask = _path(options.input), _path(options.mask)
    output = _output(options, config, workdir) if multihost.is_first() else None
    if options.mode == "train":
        if not options.weights and (options["checkpoint"].present or options["ema"].present):
            raise UsageError("In training, --checkpoint and --noema choose among --weights; a resume takes the latest.")
        if not (options.config or options.weights or saved_checkpoints(workdir)):
            _require_known_start(RunFolder(workdir), config)
        trainer.train(config, workdir, weights if options.weights else None, overwrite=options.overwrite)
    elif options.mode == "eval":
        modes.evaluate(config, weights, output)
    elif options.mode == "score" and source:
        modes.score(config, None if options.config else weights, source, output)
    elif options.mode == "predict" and output:
        modes.predict(config, weights, output, source, mask, options.absent)
    elif options.mode == "export" and output:
        modes.export(config, weights, output)
    elif options.mode == "pack" and output:
        modes.pack(config, output)
    elif options.mode == "preview" and output:
        modes.preview(config, output)


def _output(options: flags.FlagValues, config: ConfigDict, workdir: Path) -> Output | None:
    source, mask, output = (_path(options[name].value) for name in ("input", "mask", "output"))
    if remote := [path for path in (source, mask, output) if path and is_remote(path)]:
        raise UsageError(f"{remote[0]} must be a local path. Only --workdir and --weights may be in a bucket.")
    if output is None:
        return None
    inputs = [workdir, mask, _path(options.weights), *_paths_named_in(config)]
    inputs += [config_file(options.config)] if options.config else []
    return Output(options.mode, output, [path for path in inputs if path], source, options.overwrite)


def _paths_named_in(config: ConfigDict) -> list[Path]:
    """Returns `data.root`, and the local files and run folders that other settings name."""
    named = []
    for value in flatten(config).values():
        with suppress(OSError, ValueError, RuntimeError):  # Most settings are no paths at all.
            if isinstance(value, str) and value:
                path = Path(value).expanduser()
                named += [path] if path.is_file() or RunFolder(path).config_file.is_file() else []
    return [*named, Path(config.data.root).expanduser()] if config.data.root else named


def _require_known_start(folder: RunFolder, config: ConfigDict) -> None:
    if folder.read_record().weights is None and not config.checkpoint.mirror:
        raise UsageError(
            f"{folder.path} has no checkpoint, and is too old to say which weights it started from. "
            "Run the command that started it again."
        )


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("WARNING: " if record.levelno == logging.WARNING else "") + super().format(record)


def main(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    if {"--help", "-h"} & set(arguments):
        flags_help = _define_flags().get_help(include_special_flags=False).split(":", 1)[1]
        print(_USAGE.format(COMMAND), flags_help, "\n\nRecipes and their presets:\n", explain.recipes(), sep="")
        return 0
    try:
        options, overrides = _parse(arguments)
        config, workdir = _config_and_workdir(options, overrides)
        if options.mode == "config":
            print(explain.explained(config, config_file(options.config) if options.config else None))
        else:
            _dispatch(options, config, workdir)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    except Failure as failure:
        print(f"Error: {failure}", file=sys.stderr)
        return 1
    return 0


def run() -> NoReturn:
    runtime.configure()
    handler, logger = logging.StreamHandler(), logging.getLogger("jaxtrain")
    handler.setFormatter(_Formatter())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        status = main(sys.argv[1:])
        together = status not in (1, 2)
    except KeyboardInterrupt:
        status, together = 130, False
    except BaseException:
        traceback.print_exc()
        status, together = 1, False
    if not together and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stdout.flush()
        os._exit(status)  # An orderly exit would wait for the other processes, which wait for this one.
    sys.exit(status)
