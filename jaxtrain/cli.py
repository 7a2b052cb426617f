"""The command line: parses the flags, runs the chosen mode, and turns errors into messages and exit statuses."""

import logging
import os
import re
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from absl import flags
from ml_collections import ConfigDict

from jaxtrain import runtime
from jaxtrain.config import explain
from jaxtrain.config.loading import config_file, load_config, with_overrides
from jaxtrain.errors import COMMAND, Failure, Interrupted, UsageError, require_choice
from jaxtrain.paths import as_path, is_remote
from jaxtrain.storage import trust
from jaxtrain.storage.outputs import Output
from jaxtrain.storage.run_folder import RunFolder

_USAGE = """Train a model, or evaluate, run and export a trained one.

Follow an object through a video from one click, with SAM 2.1's published weights:
  {0} --mode=predict --config=vos:sam2_tiny --input=clip.mp4 --point=X,Y --output=FOLDER
Train the quick start, which needs no data:
  {0} --config=vos
Train a recipe on your data. With --weights, fine-tune an earlier run or a weights file:
  {0} --config=RECIPE:PRESET,... --config.data.root=DATA [--workdir=RUN] [--weights=EARLIER]
Resume a run:
  {0} --workdir=RUN
Evaluate a run on held-out data:
  {0} --mode=eval --workdir=RUN [--output=scores.json]
Run inference on new input:
  {0} --mode=predict --workdir=RUN --input=INPUT [--mask=first.png] --output=FOLDER
Turn a folder of videos into training data, with masks from a model:
  {0} --mode=label --config=vos:sam2_tiny --input=FOOTAGE --output=LABELLED
Score saved predictions against the labels:
  {0} --mode=score --config=CONFIG --input=PREDICTIONS [--output=scores.json]
Export the weights as safetensors, and the model as StableHLO:
  {0} --mode=export --workdir=RUN --output=model.safetensors
Pack a data set into a few large files:
  {0} --mode=pack --config=CONFIG --config.data.root=DATA --output=FOLDER
Draw the first training batch, with its augmentation:
  {0} --mode=preview --config=CONFIG --output=FOLDER
Compare the runs in a folder on one page:
  {0} --mode=compare --input=runs --output=runs.html
Print every config key with its value and its meaning:
  {0} --mode=config --config=CONFIG

Override any config key with --config.KEY=VALUE, such as --config.optimizer.lr=3e-4. For distributed training under
SLURM or Open MPI, or on a TPU pod, start the same command in every process.

Flags:"""
_COMMON_FLAGS = ("mode", "config", "workdir", "coordinator", "num_processes", "process_id", "allow_code")
_JOINT_MODES = ("train", "eval", "label")  # Every process takes part in these.
_PROMPT_FLAGS = ("mask", "box", "point", "absent", "prompts")
_WEIGHT_FLAGS = ("weights", "checkpoint", "ema")
# Each mode's required flags and its optional ones. Every mode also takes the common flags.
_MODES = {
    "train": ((), (*_WEIGHT_FLAGS, "overwrite")),
    "eval": ((), (*_WEIGHT_FLAGS, "output", "overwrite")),
    "predict": (("output",), (*_WEIGHT_FLAGS, *_PROMPT_FLAGS, "input", "overwrite")),
    "label": (("input", "output"), (*_WEIGHT_FLAGS, *_PROMPT_FLAGS)),
    "score": (("input",), ("output", "overwrite")),
    "export": (("output",), (*_WEIGHT_FLAGS, "overwrite")),
    "pack": (("output",), ("overwrite",)),
    "preview": (("output",), ("overwrite",)),
    "compare": (("input", "output"), ("overwrite",)),
    "config": ((), ()),
}


def _define_flags() -> flags.FlagValues:
    options = flags.FlagValues()
    for name, default, meaning in (
        ("mode", "train", f"What to do: {', '.join(_MODES)}."),
        ("config", None, "A config file or a shipped recipe, optionally with presets, such as vos:r18_deaott,small."),
        (
            "workdir",
            None,
            "The run folder, locally or in a bucket. By default it is in runs/, named after the config, its presets, "
            "the data and the overrides.",
        ),
        ("weights", None, "The weights to use or to fine-tune: a run folder, a checkpoint folder or a weights file."),
        ("checkpoint", "latest", "Which checkpoint of a run folder to use: latest, best or a step number."),
        (
            "input",
            None,
            "The file or folder to run inference on, the saved predictions to score, or the runs to compare.",
        ),
        ("mask", None, "The object mask of a video's first frame, or a folder of masks named after their frames."),
        ("absent", "", "Objects to mark as absent from a frame, to correct the tracking there: FRAME:ID,FRAME:ID."),
        (
            "prompts",
            None,
            "A JSON file of masks, boxes and clicks: jaxtrain's own, COCO's, or LabelMe's (or a folder).",
        ),
        ("output", None, "The file or folder to write the result to."),
        ("coordinator", None, "HOST:PORT of process 0, for distributed training without a launcher that provides it."),
    ):
        flags.DEFINE_string(name, default, meaning, flag_values=options)
    for name, meaning in (
        ("box", "A box around an object to track, in pixels: X0,Y0,X1,Y1[,id=N][,frame=NAME]."),
        ("point", "A click on an object to track, or beside it, in pixels: X,Y[,negative][,id=N][,frame=NAME]."),
    ):
        flags.DEFINE_multi_string(name, [], meaning, flag_values=options)
    flags.DEFINE_integer(
        "num_processes",
        None,
        "The number of processes that join --coordinator. 1 runs a single process, even under a launcher.",
        flag_values=options,
    )
    flags.DEFINE_integer(
        "process_id", None, "This process's rank, from 0, among those that join --coordinator.", flag_values=options
    )
    for name, enabled, meaning in (
        ("ema", True, "Use a checkpoint's EMA weights if it has them. --noema uses the weights as they were trained."),
        (
            "overwrite",
            False,
            "Replace output files that jaxtrain did not write or that were edited since. In training, take over a "
            "checkpoint.mirror that this run last wrote to from another folder.",
        ),
        ("allow_code", False, "Trust the Python code that a saved run's config names, and remember that choice."),
    ):
        flags.DEFINE_boolean(name, enabled, meaning, flag_values=options)
    return options


def _parse(arguments: Sequence[str]) -> tuple[flags.FlagValues, dict[str, str]]:
    """Returns the flags, and the `--config.KEY=VALUE` overrides, which only the loaded config can check."""
    overrides = {}
    other_arguments = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not (match := re.fullmatch(r"--config\.([^=]+)(?:=(.*))?", argument, re.DOTALL)):
            other_arguments.append(argument)
        elif match[2] is not None:
            overrides[match[1]] = match[2]
        elif remaining and not remaining[0].startswith("--"):
            overrides[match[1]] = remaining.pop(0)
        else:
            raise UsageError(f"{argument} needs a value: {argument}=VALUE.")
    options = _define_flags()
    try:
        _, *stray = options(["jaxtrain", *other_arguments])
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
    """Loads the config from `--config`, or else from the run that `--workdir` or `--weights` names."""
    workdir, weights = _path(options.workdir), _path(options.weights)
    if options.config:
        config = load_config(options.config, overrides)
        return config, workdir or _base_workdir(options.config, config.data.root)
    if workdir is None and weights and options.mode != "train":
        workdir = RunFolder.of_weights(weights).path
    if workdir is None:
        raise UsageError("Pass --config, such as --config=configs/vos.py, or a run's --workdir (see --help).")
    config = with_overrides(RunFolder(workdir).read_config(), overrides)
    if options.mode != "config":
        trust.check_code(config, workdir, named_by_user=overrides, agreed=options.allow_code)
    return config, workdir


def _base_workdir(config_spec: str, data_root: str) -> Path:
    """Returns `runs/CONFIG_PRESETS_DATA`, with which the name of the default run folder starts."""
    source, _, presets = config_spec.partition(":")
    data_name = Path(data_root).resolve().name if data_root else ""
    parts = [Path(source).stem, *presets.split(","), data_name]
    return Path("runs", "_".join(filter(None, parts)))


def _dispatch(options: flags.FlagValues, overrides: dict[str, str], config: ConfigDict, workdir: Path) -> None:
    # These imports are late so that --help and mistakes in the flags do not wait for JAX.
    from jaxtrain import modes
    from jaxtrain.engine import trainer
    from jaxtrain.engine.default_folder import default_workdir
    from jaxtrain.engine.parallel import launch, multihost
    from jaxtrain.engine.task import PromptFlags
    from jaxtrain.weights.selection import Weights, saved_checkpoints

    launch.join(options.coordinator, options.num_processes, options.process_id, training=options.mode == "train")
    if not multihost.is_first_process():
        logging.getLogger("jaxtrain").setLevel(logging.ERROR)
        if options.mode not in _JOINT_MODES:
            return
    needs_run = options.mode == "train" or ("weights" in _MODES[options.mode][1] and not options.weights)
    if needs_run and not options.workdir:
        choose = partial(
            default_workdir, workdir, load_config(options.config), config, overrides, options.mode == "train"
        )
        # Hosts without a shared folder might otherwise disagree.
        workdir = Path(multihost.from_first(lambda: str(choose()))) if options.mode in _JOINT_MODES else choose()
    weights = Weights(_path(options.weights) or workdir, options.checkpoint, options.ema)
    are_weights_named = options.weights or options.workdir or options["checkpoint"].present
    # With None, a mode takes the config's published weights.
    trained = weights if are_weights_named or saved_checkpoints(workdir) else None
    source, mask = _path(options.input), _path(options.mask)
    prompts = PromptFlags(options.box, options.point, options.absent, _path(options.prompts))
    writes_output = multihost.is_first_process() or options.mode == "label"
    output = _output(options, config, workdir) if writes_output else None
    if options.mode == "train":
        if not options.weights and (options["checkpoint"].present or options["ema"].present):
            raise UsageError("In training, --checkpoint and --noema choose among --weights; a resume takes the latest.")
        if not (options.config or options.weights or saved_checkpoints(workdir)):
            _require_known_start(RunFolder(workdir), config)
        trainer.train(config, workdir, weights if options.weights else None, overwrite=options.overwrite)
    elif options.mode == "eval":
        modes.evaluate(config, trained, output)
    elif options.mode == "score" and source:
        modes.score(config, None if options.config else weights, source, output)
    elif options.mode == "predict" and output:
        modes.predict(config, trained, output, source, mask, prompts)
    elif options.mode == "label" and source and output:
        modes.label(config, trained, output, source, mask, prompts)
    elif options.mode == "export" and output:
        modes.export(config, trained, output)
    elif options.mode == "pack" and output:
        modes.pack(config, output)
    elif options.mode == "preview" and output:
        modes.preview(config, output)


def _compare(options: flags.FlagValues, overrides: dict[str, str]) -> None:
    from jaxtrain.reports.comparison import write_comparison

    if options.config or options.workdir or overrides:
        raise UsageError("--mode=compare takes each run's own config. Pass only --input and --output.")
    if (page := Path(options.output).expanduser()).suffix != ".html":
        raise UsageError(f"--output={page} must name an .html file.")
    write_comparison(as_path(options.input), page, options.overwrite)


def _output(options: flags.FlagValues, config: ConfigDict, workdir: Path) -> Output | None:
    """Returns the command's `--output`, if it has one, with the inputs that writing it must not overwrite."""
    from jaxtrain.modes import paths_named_in

    source, mask, prompts, output = (_path(options[name].value) for name in ("input", "mask", "prompts", "output"))
    if remote := [path for path in (source, mask, prompts, output) if path and is_remote(path)]:
        raise UsageError(f"{remote[0]} must be a local path. Only --workdir and --weights may be in a bucket.")
    if output is None:
        return None
    inputs = [workdir, mask, prompts, _path(options.weights), *paths_named_in(config)]
    if options.config:
        inputs.append(config_file(options.config))
    return Output(options.mode, output, [path for path in inputs if path], source, options.overwrite)


def _require_known_start(folder: RunFolder, config: ConfigDict) -> None:
    """Refuses to restart a run from step 0 if it did not record whether it began with `--weights`."""
    if folder.read_record().weights is None and not config.checkpoint.mirror:
        raise UsageError(
            f"{folder.path} has no checkpoint, and is too old to say which weights it started from. "
            "Run the command that started it again."
        )


class _Formatter(logging.Formatter):
    """Prints bare messages, and marks the warnings among them."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = "WARNING: " if record.levelno == logging.WARNING else ""
        return prefix + super().format(record)


def main(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    if {"--help", "-h"} & set(arguments):
        flags_help = _define_flags().get_help(include_special_flags=False).split(":", 1)[1]
        print(_USAGE.format(COMMAND), flags_help, "\n\nRecipes and their presets:\n", explain.format_recipes(), sep="")
        return 0
    try:
        options, overrides = _parse(arguments)
        if options.mode == "compare":
            _compare(options, overrides)
            return 0
        config, workdir = _config_and_workdir(options, overrides)
        if options.mode == "config":
            print(explain.format_config(config, config_file(options.config) if options.config else None))
        else:
            _dispatch(options, overrides, config, workdir)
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


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("jaxtrain")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def run() -> NoReturn:
    """Runs the command in `sys.argv` and exits. This is the entry point of `main.py` and of the `jaxtrain` script."""
    runtime.configure()
    runtime.is_command_line = True
    _log_to_stderr()
    all_processes_are_exiting = False
    try:
        status = main(sys.argv[1:])
        all_processes_are_exiting = status not in (1, 2)
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
        status = 1
    if not all_processes_are_exiting and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stdout.flush()
        os._exit(status)  # An orderly exit would wait for the other processes, which wait for this one.
    sys.exit(status)
