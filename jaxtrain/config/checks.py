"""The bounds of the settings that every recipe has, and the combinations of them that are refused."""

from math import inf

from ml_collections import ConfigDict

from jaxtrain.config.validation import refuse_together, require_bounds
from jaxtrain.errors import UsageError, require_choice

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
    "data.split_version": (1, 2),
    "data.max_unreadable": (0, 1),
}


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
