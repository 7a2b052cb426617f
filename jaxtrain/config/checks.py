"""Checks of the settings that every recipe has: their bounds, their lengths and their combinations."""

from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.errors import UsageError, require_choice

# The inclusive bounds of each number, or of each item of a list.
_BOUNDS = {
    "seed": (0, 2**31 - 1),
    "steps": (1, 2**31 - 2),
    "epochs": (0, inf),
    "steps_per_epoch": (0, inf),
    "stop_at": (0, inf),
    "batch_size": (1, inf),
    "accumulate": (1, inf),
    "log_every": (1, inf),
    "eval_every": (-1, inf),
    "eval_epochs": (0, inf),
    "eval_changes": (0, inf),
    "picture_every": (-1, inf),
    "picture_keep": (0, inf),
    "debug_every": (0, inf),
    "optimizer.lr": (0, inf),
    "optimizer.weight_decay": (0, inf),
    "optimizer.clip": (0, inf),
    "optimizer.betas": (0, 1),
    "optimizer.momentum": (0, 1),
    "optimizer.dampening": (0, 1),
    "optimizer.loss_multiplier": (0, inf),
    "optimizer.penalty": (0, inf),
    "optimizer.sam": (0, inf),
    "optimizer.lookahead": (0, inf),
    "optimizer.lookahead_alpha": (0, 1),
    "schedule.warmup_ratio": (0, 1),
    "schedule.warmup_start": (-1, 1),
    "schedule.warmup_power": (0.01, inf),
    "schedule.rest_ratio": (0, 1),
    "schedule.min_lr": (0, inf),
    "schedule.final_ratio": (0, 1),
    "schedule.restarts": (1, inf),
    "schedule.gamma": (0, 1),
    "schedule.every": (1, inf),
    "schedule.onecycle.peak": (0, 1),
    "schedule.onecycle.start_divisor": (1e-9, inf),
    "schedule.onecycle.end_divisor": (1e-9, inf),
    "plateau.factor": (0, 1),
    "plateau.patience": (0, inf),
    "plateau.threshold": (0, inf),
    "plateau.cooldown": (0, inf),
    "plateau.min_lr": (0, inf),
    "plateau.every": (1, inf),
    "plateau.epochs": (0, inf),
    "early_stop.patience": (0, inf),
    "early_stop.grace": (0, inf),
    "early_stop.min_delta": (0, inf),
    "ema.ratio": (0, inf),
    "ema.decay": (0, 1),
    "ema.ramp": (1, inf),
    "ema.periodic.every": (1, inf),
    "ema.periodic.copy_every": (1, inf),
    "weighting.lr": (0, inf),
    "weighting.temperature": (1e-6, inf),
    "weighting.alpha": (0, inf),
    "weighting.limit": (0, inf),
    "weighting.threshold.limit": (0, inf),
    "weighting.threshold.initial": (0, inf),
    "weighting.threshold.low": (0, inf),
    "weighting.threshold.high": (0, inf),
    "weighting.threshold.begin": (0, inf),
    "weighting.threshold.end": (0, inf),
    "loss_scale.initial": (2**-126, 2**127),
    "loss_scale.growth": (1, inf),
    "loss_scale.backoff": (0.001, 1),
    "loss_scale.interval": (1, inf),
    "loss_scale.ceiling": (0, inf),
    "loss_scale.floor": (0, inf),
    "loss_scale.replays": (-1, inf),
    "loss_scale.replays_per_step": (1, inf),
    "checkpoint.every": (0, inf),
    "checkpoint.epochs": (0, inf),
    "checkpoint.evaluations_from": (0, inf),
    "checkpoint.keep": (1, inf),
    "checkpoint.keep_best": (1, inf),
    "checkpoint.keep_every": (0, inf),
    "export.size": (1, 4096),
    "export.batch_size": (1, inf),
    "divergence.patience": (0, inf),
    "divergence.rollbacks": (0, inf),
    "profile.after": (0, inf),
    "profile.steps": (0, inf),
    "data.split_version": (1, 2),
    "data.threads": (1, inf),
    "data.workers": (-1, inf),
    "data.max_unreadable": (0, 1),
}


def check_settings(config: ConfigDict) -> None:
    """Raises a `UsageError` that names the first of the engine's settings that is invalid."""
    require_bounds(config, _BOUNDS)
    if config.optimizer.lr < config.schedule.min_lr:
        raise UsageError(
            f"optimizer.lr={config.optimizer.lr} is below schedule.min_lr={config.schedule.min_lr}. Lower both."
        )
    _check_lists_and_groups(config)
    _check_optimizer_combinations(config)
    _check_schedule_combinations(config)
    _check_loss_scale_combinations(config)


def _check_lists_and_groups(config: ConfigDict) -> None:
    if len(config.optimizer.betas) != 2:
        raise UsageError(f"optimizer.betas must be two numbers, not {config.optimizer.betas}.")
    for name, group in config.optimizer.groups.items():
        for key in group:
            require_choice(f"key of optimizer.groups.{name}", key, ("match", "lr_scale", "weight_decay"))
        if not isinstance(group.get("match"), list | tuple):
            raise UsageError(f'optimizer.groups.{name} needs a list of patterns, such as match=["encoder.*"].')
    if len(config.export.size) != 2:
        raise UsageError(f"export.size must be a height and a width, not {config.export.size}.")
    for platform in config.export.platforms:
        require_choice("entry of export.platforms", platform, ("cpu", "cuda", "rocm", "tpu"))
    for logger in config.log_to:
        require_choice("entry of log_to", logger, ("wandb", "mlflow"))
    if len(config.eval_changes) % 2:
        raise UsageError(f"eval_changes must be pairs of a step and a period, not {config.eval_changes}.")
    momentum = config.schedule.onecycle.momentum
    if len(momentum) not in (0, 2):
        raise UsageError(f"schedule.onecycle.momentum must be two numbers, or none to leave it alone, not {momentum}.")


def _check_optimizer_combinations(config: ConfigDict) -> None:
    optimizer = config.optimizer
    if optimizer.dampening and optimizer.name != "sgd":
        refuse_together(config, "optimizer.dampening", "optimizer.name", "Only sgd has dampening.")
    if optimizer.dampening and optimizer.nesterov:
        refuse_together(config, "optimizer.dampening", "optimizer.nesterov", "Switch one off.")
    if optimizer.clip_only and not optimizer.clip:
        refuse_together(config, "optimizer.clip_only", "optimizer.clip", "Set a norm to clip to.")
    if optimizer.sam_running_statistics and not optimizer.sam:
        refuse_together(config, "optimizer.sam_running_statistics", "optimizer.sam", "Set a radius, such as 0.05.")


def _check_schedule_combinations(config: ConfigDict) -> None:
    schedule = config.schedule
    if schedule.warmup_ratio + schedule.rest_ratio > 1:
        refuse_together(config, "schedule.warmup_ratio", "schedule.rest_ratio", "They add up to more than the run.")
    if schedule.name == "onecycle" and schedule.restarts > 1:
        refuse_together(config, "schedule.name", "schedule.restarts", "That schedule has a single cycle.")
    if schedule.name == "onecycle" and schedule.final_ratio:
        refuse_together(config, "schedule.name", "schedule.final_ratio", "Set schedule.onecycle.end_divisor instead.")
    if schedule.name == "onecycle" and schedule.per_epoch:
        refuse_together(config, "schedule.name", "schedule.per_epoch", "That schedule changes with every update.")
    if config.plateau.metric and config.plateau.min_lr >= config.optimizer.lr:
        refuse_together(config, "plateau.min_lr", "optimizer.lr", "Lower plateau.min_lr.")


def _check_loss_scale_combinations(config: ConfigDict) -> None:
    scale = config.loss_scale
    if scale.replays and config.precision in ("fp32", "tf32", "bf16"):
        refuse_together(config, "loss_scale.replays", "precision", "Only fp16 has a loss scale to lower.")
    if scale.floor > scale.initial:
        refuse_together(config, "loss_scale.floor", "loss_scale.initial", "Start above the floor.")
    if 0 < scale.ceiling < scale.floor:
        refuse_together(config, "loss_scale.floor", "loss_scale.ceiling", "Raise the ceiling.")
