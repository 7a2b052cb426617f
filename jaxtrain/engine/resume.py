"""Whether a command continues the run that is in its folder, and what the run keeps when a setting changes."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.code import CODE_REFERENCE
from jaxtrain.config.defaults import IN_EPOCHS
from jaxtrain.config.loading import flatten
from jaxtrain.engine.task import FirstWeightsKey, ScoringKey, Task
from jaxtrain.errors import UsageError
from jaxtrain.patterns import matches
from jaxtrain.storage.checkpoint import Checkpoint, read_ranking
from jaxtrain.storage.fingerprint import fingerprint
from jaxtrain.storage.run_record import RunRecord, SavedRun

log = logging.getLogger(__name__)

_EVAL_INTERVAL_KEYS = ("eval_every", "eval_epochs", "eval_changes")
# These keys alter how a run is executed, monitored or located, but not what it learns.
_MAY_CHANGE_ON_RESUME = (
    *_EVAL_INTERVAL_KEYS,
    *("stop_at", "follows", "published_at", "parallel", "accumulate", "history", "checkpoint.*", "export.*", "test.*"),
    *("log_every", "log_to", "picture_every", "picture_keep", "debug_every"),
    *("divergence.*", "profile.*", "early_stop.*", "plateau.metric", "plateau.mode", "loss_scale.floor"),
    *("data.root", "data.split", "data.more_splits", "data.threads", "data.workers", "data.max_unreadable"),
    *("data.fingerprint", "data.file_samples", "data.trained_on", "data.held_out_seen"),
)


def first_weights_keys(task: Task, config: ConfigDict) -> list[str]:
    """Returns the keys that only choose a new run's weights."""
    patterns = ["leave_out", *(f"{name}.weights" for name in task.frozen)]
    patterns += [pattern for pattern in task.may_change_on_resume if isinstance(pattern, FirstWeightsKey)]
    return [key for key in flatten(config) if matches(key, patterns)]


def _keys_fixed_in_this_run(config: ConfigDict) -> list[str]:
    """Returns the keys that most runs may change, but that affect what this one learns."""
    keys = []
    if config.optimizer.summed or config.optimizer.penalty:
        keys.append("accumulate")
    if config.plateau.metric.startswith("eval/"):
        keys += _EVAL_INTERVAL_KEYS
    return keys


def _without_code_folders(value: Any) -> Any:
    """Reduces a reference to a user's Python file to the file's name, since its folder may move."""
    if isinstance(value, list):
        return list(map(_without_code_folders, value))
    if isinstance(value, str) and CODE_REFERENCE.search(value):
        return PurePath(value).name
    return value


def _changed_keys(saved: ConfigDict, config: ConfigDict) -> list[str]:
    """Returns the keys whose values differ, except for durations in steps that were derived from epochs."""
    old, new = flatten(saved), flatten(config)
    derived = [key for key, epochs_key in IN_EPOCHS.items() if old[epochs_key]]
    comparable = [key for key in old if key in new and key not in derived]
    return [key for key in comparable if _without_code_folders(old[key]) != _without_code_folders(new[key])]


def _length_key(saved: ConfigDict) -> str:
    return "epochs" if saved.epochs else "steps"


def may_change(task: Task, key: str) -> bool:
    """Returns whether a key has no effect on what is learned."""
    own = [pattern for pattern in task.may_change_on_resume if not isinstance(pattern, FirstWeightsKey)]
    return matches(key, [*_MAY_CHANGE_ON_RESUME, *own])


def conflicting_keys(saved: ConfigDict, config: ConfigDict, keys: Collection[str]) -> list[str]:
    """Returns those of `keys` in which `config` differs from a saved run, other than by being longer."""
    length = _length_key(saved)
    changed = [key for key in _changed_keys(saved, config) if key in keys]
    return [key for key in changed if key != length or config[key] < saved[key]]


def check_settings_match(folder: object, saved: ConfigDict, task: Task, config: ConfigDict) -> None:
    """Refuses to resume under settings that would change what the run learns. Only its length may grow."""
    fixed = _keys_fixed_in_this_run(config)
    refused = [key for key in _changed_keys(saved, config) if key in fixed or not may_change(task, key)]
    # Data may move, but not turn into generated data, and a plateau's metric may be corrected, but not added.
    refused += [key for key in ("data.root", "plateau.metric") if bool(saved[key]) != bool(config[key])]

    length = _length_key(saved)
    is_extended = config[length] > saved[length]
    if is_extended:
        refused = [key for key in refused if key != length]
    if refused:
        changes = "; ".join(f"{key} is {config[key]!r:.200} but was {saved[key]!r:.200}" for key in refused)
        raise UsageError(
            f"{folder} holds a run with other settings: {changes}. "
            f"Resume it with --workdir={folder} alone, or start a new run in another --workdir."
        )
    if is_extended:
        log.warning(
            "%s grows from %s to %s, which rescales schedules and phases.", length, saved[length], config[length]
        )


def checked_fingerprint(folder: object, saved: ConfigDict | None, data: ConfigDict) -> str:
    """Returns the fingerprint of `data.root`, once it is known to be the run's data or a change that was agreed to."""
    if not data.root:
        return ""
    root = Path(data.root).expanduser()
    saved_root = saved.data.root if saved else ""
    saved_fingerprint = saved.data.fingerprint if saved else ""
    if data.root == saved_root and not root.exists():
        return saved_fingerprint  # A finished run needs no data, and any other fails when it opens them.
    if saved_root and not saved_fingerprint and Path(saved_root).expanduser().exists():
        saved_fingerprint = fingerprint(saved_root)  # Format 1 recorded no fingerprint.

    actual = fingerprint(data.root)
    expected = data.fingerprint or saved_fingerprint
    if not expected or actual == expected:
        return actual
    if not root.exists() and "://" not in data.root:
        raise UsageError(f"data.root={data.root} does not exist.")
    if not saved_root:
        raise UsageError(f"data.root={data.root} has the fingerprint {actual}, not data.fingerprint={expected}.")
    is_same_place = Path(saved_root).expanduser().resolve() == root.resolve()
    difference = "whose files have changed since" if is_same_place else f"and data.root={data.root} holds other data"
    raise UsageError(
        f"{folder} holds a run on the data in {saved_root}, {difference}. For a new run, choose another --workdir. "
        f"To go on with this run on the changed data, add --config.data.fingerprint={actual}."
    )


def check_ranking(folder: object, task: Task, progress: Mapping[str, Any]) -> None:
    """Refuses to resume with another main metric, whose scores could not be ranked together with the saved ones."""
    saved = _describe_best(progress["metric"], progress["higher_is_better"])
    requested = _describe_best(task.metric, task.higher_is_better)
    if progress["ranking"] and saved != requested:
        raise UsageError(
            f"{folder} keeps the checkpoint with {saved}, and these test.* settings ask for {requested}. "
            "Resume with the earlier ones, and pass the new ones to --mode=eval."
        )


def _describe_best(metric: str, higher_is_better: bool) -> str:
    return f"the {'highest' if higher_is_better else 'lowest'} {metric}"


def continued_record(
    record: RunRecord, saved: SavedRun, checkpoint: Checkpoint, task: Task, config: ConfigDict
) -> RunRecord:
    """Returns the record of a run that goes on from `checkpoint`, with the checkpoints that must now be kept for good.

    These are a finished model, those that an earlier `checkpoint.keep_every` promised, and the best ones of a ranking
    that starts anew because later scores will not be comparable with theirs.
    """
    kept_steps = set(record.kept_steps)
    length = _length_key(saved.config)
    is_extended = config[length] > saved.config[length]
    if checkpoint.progress.get("finished", is_extended):  # Format 1 does not record whether a run had finished.
        kept_steps.add(checkpoint.step)
    if keep_every := saved.config.checkpoint.keep_every:
        kept_steps.update(step for step in saved.steps if step % keep_every == 0)

    changed = _changed_scoring_keys(saved.config, task, config)
    best_steps = [step for step, _ in read_ranking(checkpoint.progress)]
    if changed and best_steps:
        log.info(
            "%s changed, so the ranking starts anew. The best so far, step %d, is kept.", changed[0], best_steps[0]
        )
        return replace(record, kept_steps=sorted({*kept_steps, *best_steps}), ranked_after=checkpoint.step)
    return replace(record, kept_steps=sorted(kept_steps))


def _changed_scoring_keys(saved: ConfigDict, task: Task, config: ConfigDict) -> list[str]:
    """Returns the changed keys that make later scores incomparable with earlier ones."""
    scoring = ["data.split", "test.*"]
    scoring += [pattern for pattern in task.may_change_on_resume if isinstance(pattern, ScoringKey)]
    if saved.data.fingerprint:
        scoring.append("data.fingerprint")
    # With a plain string, the task says that a key has no effect on the scores, even if it is under `test`.
    neutral = [pattern for pattern in task.may_change_on_resume if type(pattern) is str]
    return [key for key in _changed_keys(saved, config) if matches(key, scoring) and not matches(key, neutral)]


def without_outdated_scores(progress: dict[str, Any], record: RunRecord, config: ConfigDict) -> dict[str, Any]:
    """Drops what a checkpoint remembers of evaluations, if their data or settings have changed since."""
    if progress.get("ranked_after", 0) == record.ranked_after:
        return progress
    outdated_hooks = ["StopEarly"]
    if config.plateau.metric.startswith("eval/"):
        outdated_hooks.append("ReduceOnPlateau")
    hook_states = {name: state for name, state in progress["hooks"].items() if name not in outdated_hooks}
    return progress | {"ranking": [], "hooks": hook_states}
