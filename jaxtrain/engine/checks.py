"""What is refused before training starts."""

import logging
from collections.abc import Mapping
from math import inf
from pathlib import PurePath
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config import flatten, refuse_together, require_bounds
from jaxtrain.engine.run_folder import RunFolder
from jaxtrain.engine.task import Task, Variables
from jaxtrain.errors import UsageError, require_choice, some
from jaxtrain.trees import matches, named_leaves

log = logging.getLogger(__name__)

_BOUNDS = {
    "seed": (0, 2**31 - 1),
    "steps": (1, 2**31 - 2),
    **dict.fromkeys(("epochs", "steps_per_epoch", "eval_epochs", "debug_every", "checkpoint.epochs"), (0, inf)),
    **{f"optimizer.{key}": (0, inf) for key in ("penalty", "sam", "lookahead", "loss_multiplier")},
    **{f"optimizer.{key}": (0, 1) for key in ("momentum", "dampening", "lookahead_alpha")},
    **{f"plateau.{key}": (0, inf) for key in ("patience", "threshold", "cooldown", "min_lr", "epochs")},
    **{f"schedule.onecycle.{key}": (1e-9, inf) for key in ("start_divisor", "end_divisor")},
    **dict.fromkeys(("plateau.every", "schedule.every", "ema.ramp", "ema.periodic.every"), (1, inf)),
    **dict.fromkeys(("plateau.factor", "schedule.onecycle.peak", "schedule.gamma", "ema.decay"), (0, 1)),
    **dict.fromkeys(("early_stop.patience", "early_stop.min_delta", "checkpoint.evaluations_from"), (0, inf)),
    "early_stop.grace": (0, inf),
    **{f"weighting.{key}": (0, inf) for key in ("lr", "alpha", "limit")},
    **{f"weighting.threshold.{key}": (0, inf) for key in ("limit", "initial", "low", "high", "begin", "end")},
    "weighting.temperature": (1e-6, inf),
    "ema.periodic.copy_every": (1, inf),
    "loss_scale.floor": (0, inf),
    "loss_scale.replays": (-1, inf),
    "loss_scale.replays_per_step": (1, inf),
    "stop_at": (0, inf),
    "batch_size": (1, inf),
    "accumulate": (1, inf),
    "log_every": (1, inf),
    "eval_every": (-1, inf),
    **dict.fromkeys(("eval_changes", "picture_keep"), (0, inf)),
    "picture_every": (-1, inf),
    "optimizer.lr": (0, inf),
    "optimizer.weight_decay": (0, inf),
    "optimizer.clip": (0, inf),
    "optimizer.betas": (0, 1),
    **dict.fromkeys(("schedule.warmup_ratio", "schedule.rest_ratio"), (0, 1)),
    "schedule.warmup_start": (-1, 1),
    "schedule.warmup_power": (0.01, inf),
    "schedule.min_lr": (0, inf),
    "schedule.restarts": (1, inf),
    "ema.ratio": (0, inf),
    "loss_scale.initial": (2**-126, 2**127),
    "loss_scale.growth": (1, inf),
    "loss_scale.backoff": (0.001, 1),
    "loss_scale.interval": (1, inf),
    "loss_scale.ceiling": (0, inf),
    "checkpoint.every": (0, inf),
    "checkpoint.keep": (1, inf),
    "checkpoint.keep_best": (1, inf),
    "checkpoint.keep_every": (0, inf),
    "export.size": (1, 4096),
    "export.batch_size": (1, inf),
    "divergence.patience": (0, inf),
    "divergence.rollbacks": (0, inf),
    "profile.after": (0, inf),
    "profile.steps": (0, inf),
    "data.threads": (1, inf),
    "data.workers": (0, inf),
    "data.max_unreadable": (0, 1),
}
# Settings that a resumed run may change: they alter how it is run, watched or found, but not what is learned.
_HARMLESS = (
    *("stop_at", "follows", "leave_out", "parallel", "accumulate", "history", "checkpoint.*", "export.*", "test.*"),
    *("log_every", "eval_every", "eval_epochs", "eval_changes", "picture_every", "picture_keep", "debug_every"),
    *("divergence.*", "profile.*", "early_stop.*", "plateau.metric", "plateau.mode", "loss_scale.floor"),
    *("data.root", "data.split", "data.more_splits", "data.threads", "data.workers", "data.max_unreadable"),
    *("*.pretrained", "model.rematerialise", "data.cached_*"),  # Every recipe that has them spells them so.
)


def check_settings(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    if config.optimizer.lr < config.schedule.min_lr:
        raise UsageError(
            f"optimizer.lr={config.optimizer.lr} is below schedule.min_lr={config.schedule.min_lr}. Lower both."
        )
    if len(config.optimizer.betas) != 2:
        raise UsageError(f"optimizer.betas must be two numbers, not {config.optimizer.betas}.")
    for name, group in config.optimizer.groups.items():
        for key in group:
            require_choice(f"key of optimizer.groups.{name}", key, ("match", "lr_scale", "weight_decay"))
    if len(config.export.size) != 2:
        raise UsageError(f"export.size must be a height and a width, not {config.export.size}.")
    for platform in config.export.platforms:
        require_choice("entry of export.platforms", platform, ("cpu", "cuda", "rocm", "tpu"))
    if len(config.eval_changes) % 2:
        raise UsageError(f"eval_changes must be pairs of a step and a period, not {config.eval_changes}.")
    if len(momentum := config.schedule.onecycle.momentum) not in (0, 2):
        raise UsageError(f"schedule.onecycle.momentum must be two numbers, or none to leave it alone, not {momentum}.")
    for clash, first, second, advice in _conflicts(config):
        if clash:
            refuse_together(config, first, second, advice)


def _conflicts(config: ConfigDict) -> list[tuple[object, str, str, str]]:
    optimizer, schedule, scale = config.optimizer, config.schedule, config.loss_scale
    damped, one_cycle = optimizer.dampening > 0, schedule.name == "onecycle"
    unscaled = config.precision in ("fp32", "bf16")
    return [
        (damped and optimizer.name != "sgd", "optimizer.dampening", "optimizer.name", "Only sgd has dampening."),
        (damped and optimizer.nesterov, "optimizer.dampening", "optimizer.nesterov", "Switch one off."),
        (optimizer.clip_only and not optimizer.clip, "optimizer.clip_only", "optimizer.clip", "Set a norm to clip to."),
        (
            optimizer.sam_running_statistics and not optimizer.sam,
            *("optimizer.sam_running_statistics", "optimizer.sam", "Set a radius, such as 0.05."),
        ),
        (
            schedule.warmup_ratio + schedule.rest_ratio > 1,
            *("schedule.warmup_ratio", "schedule.rest_ratio", "They add up to more than the run."),
        ),
        (one_cycle and schedule.restarts > 1, "schedule.name", "schedule.restarts", "There is one cycle."),
        (one_cycle and schedule.per_epoch, "schedule.name", "schedule.per_epoch", "The cycle moves with every update."),
        (unscaled and scale.replays, "loss_scale.replays", "precision", "Only fp16 has a loss scale to lower."),
        (scale.floor > scale.initial, "loss_scale.floor", "loss_scale.initial", "Start above the floor."),
        (0 < scale.ceiling < scale.floor, "loss_scale.floor", "loss_scale.ceiling", "Raise the ceiling."),
        (
            config.plateau.metric and config.plateau.min_lr >= optimizer.lr,
            "plateau.min_lr",
            "optimizer.lr",
            "Lower it.",
        ),
    ]


def _steering(config: ConfigDict) -> list[str]:
    """Settings that are harmless to change in most runs, but not in this one."""
    keys = ["accumulate"] if config.optimizer.summed or config.optimizer.penalty else []
    return keys + (["eval_every", "eval_epochs", "eval_changes"] if config.plateau.metric.startswith("eval/") else [])


def _comparable(config: ConfigDict) -> dict[str, Any]:
    """A user's files may move."""
    moved = {"task": PurePath(config.task).name, "extend": [PurePath(name).name for name in config.extend]}
    return flatten(config) | moved


def check_ranking(folder: object, task: Task, progress: Mapping[str, Any]) -> None:
    """Scores of two kinds cannot be ranked together."""
    saved, given = (progress["metric"], progress["higher_is_better"]), (task.metric, task.higher_is_better)
    if progress["ranking"] and saved != given:
        was, now = (f"the {'highest' if higher else 'lowest'} {metric}" for metric, higher in (saved, given))
        raise UsageError(
            f"{folder} keeps the checkpoint with {was}, and these test.* settings ask for {now}. "
            "Resume with the earlier ones, and pass the new ones to --mode=eval."
        )


def check_patterns(config: ConfigDict, variables: Variables) -> None:
    """A list of patterns that matches nothing is a typing mistake."""
    whole = named_leaves(variables)
    inner = [name.partition(".")[2] for name in whole]
    for key, names in (("optimizer.frozen", inner), ("optimizer.clip_only", inner), ("ema.match", whole)):
        if config[key] and names and not any(matches(name, config[key]) for name in names):
            raise UsageError(
                f"{key}={config[key]} matches no variable. A pattern must fit a whole name: {some(names)}."
            )


def check_resume(folder: RunFolder, task: Task, config: ConfigDict) -> None:
    """Refuses to go on with a run under settings that would make it another one."""
    saved, given = _comparable(folder.read_config()), _comparable(config)
    harmless = [*_HARMLESS, *task.may_change_on_resume, *(f"{name}.weights" for name in task.frozen)]
    changed = [key for key in saved if key in given and saved[key] != given[key]]
    changed = [key for key in changed if key in _steering(config) or not matches(key, harmless)]
    # Data may move, but not turn into generated data, and a plateau's metric may be corrected, but not added.
    changed += [key for key in ("data.root", "plateau.metric") if bool(saved[key]) != bool(given[key])]
    length = "epochs" if saved["epochs"] else "steps"
    longer = given[length] > saved[length]
    if refused := [key for key in changed if not (key == length and longer)]:
        changes = "; ".join(f"{key} is {given[key]!r:.200} but was {saved[key]!r:.200}" for key in refused)
        raise UsageError(
            f"{folder.path} holds a run with other settings: {changes}. "
            f"Resume it with --workdir={folder.path} alone, or start a new run in another --workdir."
        )
    if saved["data.root"] != given["data.root"]:
        log.warning(
            "data.root was %s. This run assumes that %s holds the same data.", saved["data.root"], given["data.root"]
        )
    if longer:
        log.warning(
            "%s grows from %s to %s, which rescales schedules and phases.", length, saved[length], given[length]
        )
