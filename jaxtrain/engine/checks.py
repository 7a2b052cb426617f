"""What is refused before training starts."""

import logging
from math import inf

from ml_collections import ConfigDict

from jaxtrain.config import flatten, require_bounds
from jaxtrain.engine.run_folder import RunFolder
from jaxtrain.errors import UsageError
from jaxtrain.trees import matches

log = logging.getLogger(__name__)

_BOUNDS = {
    "seed": (0, 2**31 - 1),
    "steps": (1, 2**31 - 2),
    "stop_at": (0, inf),
    "batch_size": (1, inf),
    "accumulate": (1, inf),
    "log_every": (1, inf),
    "eval_every": (-1, inf),
    "picture_every": (-1, inf),
    "optimizer.lr": (0, inf),
    "optimizer.weight_decay": (0, inf),
    "optimizer.clip": (0, inf),
    "optimizer.betas": (0, 1),
    "schedule.warmup_ratio": (0, 1),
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
    "checkpoint.keep_every": (0, inf),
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
    *("stop_at", "follows", "parallel", "accumulate", "*_every", "checkpoint.*", "test.*", "model.pretrained"),
    *("divergence.*", "data.root", "data.split", "data.test_set", "data.*.all_frames", "data.masks.threshold"),
    *("data.threads", "data.cached_frames", "data.max_unreadable", "data.scenes.held_out", "data.workers"),
    *("profile.*", "*.rematerialise", "*.fused_attention"),
)


def check_settings(config: ConfigDict) -> None:
    require_bounds(config, _BOUNDS)
    if config.optimizer.lr < config.schedule.min_lr:
        raise UsageError(
            f"optimizer.lr={config.optimizer.lr} is below schedule.min_lr={config.schedule.min_lr}. Lower both."
        )
    if len(config.optimizer.betas) != 2:
        raise UsageError(f"optimizer.betas must be two numbers, not {config.optimizer.betas}.")


def check_resume(folder: RunFolder, config: ConfigDict) -> None:
    """Refuses to go on with a run under settings that would make it another one."""
    saved, given = flatten(folder.read_config()), flatten(config)
    changed = [key for key in saved if key in given and saved[key] != given[key] and not matches(key, _HARMLESS)]
    if bool(saved["data.root"]) != bool(given["data.root"]):  # Data may move, but not turn into generated data.
        changed.append("data.root")
    longer = given["steps"] > saved["steps"]
    if refused := [key for key in changed if not (key == "steps" and longer)]:
        changes = "; ".join(f"{key} is {given[key]!r} but was {saved[key]!r}" for key in refused)
        raise UsageError(
            f"{folder.path} holds a run with other settings: {changes}. "
            f"Resume it with --workdir={folder.path} alone, or start a new run in another --workdir."
        )
    if saved["data.root"] != given["data.root"]:
        log.warning(
            "data.root was %s. This run assumes that %s holds the same data.", saved["data.root"], given["data.root"]
        )
    if longer:
        log.warning("steps grows from %d to %d, which rescales schedules and phases.", saved["steps"], given["steps"])
