"""Whether a command continues the run that is in its folder, and what the run keeps when a setting changes."""

import logging
from collections.abc import Mapping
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
from jaxtrain.storage.checkpoint import Checkpoint, ranking
from jaxtrain.storage.fingerprint import fingerprint
from jaxtrain.storage.run_record import RunRecord, SavedRun

log = logging.getLogger(__name__)

# Settings that a resumed run may change: they alter how it is run, watched or found, but not what is learned.
_HARMLESS = (
    *("stop_at", "follows", "parallel", "accumulate", "history", "checkpoint.*", "export.*", "test.*"),
    *("log_every", "eval_every", "eval_epochs", "eval_changes", "picture_every", "picture_keep", "debug_every"),
    *("divergence.*", "profile.*", "early_stop.*", "plateau.metric", "plateau.mode", "loss_scale.floor"),
    *("data.root", "data.split", "data.more_splits", "data.threads", "data.workers", "data.max_unreadable"),
    *("data.fingerprint", "data.file_samples", "data.trained_on", "data.held_out_seen"),
)


def first_weights_keys(task: Task, config: ConfigDict) -> list[str]:
    """Returns the keys that only choose a new run's weights."""
    patterns = ["leave_out", *(f"{name}.weights" for name in task.frozen)]
    patterns += [pattern for pattern in task.may_change_on_resume if isinstance(pattern, FirstWeightsKey)]
    return [key for key in flatten(config) if matches(key, patterns)]


def _steering(config: ConfigDict) -> list[str]:
    """Settings that are harmless to change in most runs, but not in this one."""
    keys = ["accumulate"] if config.optimizer.summed or config.optimizer.penalty else []
    return keys + (["eval_every", "eval_epochs", "eval_changes"] if config.plateau.metric.startswith("eval/") else [])


def _comparable(value: Any) -> Any:
    """Leaves out the folder of a user's Python file, which may move."""
    if isinstance(value, list):
        return list(map(_comparable, value))
    return PurePath(value).name if isinstance(value, str) and CODE_REFERENCE.search(value) else value


def _changed_keys(saved: ConfigDict, config: ConfigDict) -> list[str]:
    old, new = flatten(saved), flatten(config)
    derived = [key for key, epochs_key in IN_EPOCHS.items() if old[epochs_key]]
    return [key for key in old if key in new and key not in derived and _comparable(old[key]) != _comparable(new[key])]


def _length_key(saved: ConfigDict) -> str:
    return "epochs" if saved.epochs else "steps"


def check_settings_match(folder: object, saved: ConfigDict, task: Task, config: ConfigDict) -> None:
    """Refuses to go on with a run under settings that would make it another one."""
    harmless = [*_HARMLESS, *(key for key in task.may_change_on_resume if not isinstance(key, FirstWeightsKey))]
    length = _length_key(saved)
    refused = [key for key in _changed_keys(saved, config) if key in _steering(config) or not matches(key, harmless)]
    # Data may move, but not turn into generated data, and a plateau's metric may be corrected, but not added.
    refused += [key for key in ("data.root", "plateau.metric") if bool(saved[key]) != bool(config[key])]
    longer = config[length] > saved[length]
    if refused := [key for key in refused if not (key == length and longer)]:
        changes = "; ".join(f"{key} is {config[key]!r:.200} but was {saved[key]!r:.200}" for key in refused)
        raise UsageError(
            f"{folder} holds a run with other settings: {changes}. "
            f"Resume it with --workdir={folder} alone, or start a new run in another --workdir."
        )
    if longer:
        log.warning(
            "%s grows from %s to %s, which rescales schedules and phases.", length, saved[length], config[length]
        )


def checked_fingerprint(folder: object, saved: ConfigDict | None, data: ConfigDict) -> str:
    """Returns the fingerprint of `data.root`, once it is known to be the run's data or a change that was agreed to."""
    if not data.root:
        return ""
    old_root, expected = (saved.data.root, saved.data.fingerprint) if saved else ("", "")
    if data.root == old_root and not Path(data.root).expanduser().exists():
        return expected  # A finished run needs no data, and any other fails when it opens them.
    if old_root and not expected and Path(old_root).expanduser().exists():
        expected = fingerprint(old_root)  # Format 1 recorded none.
    found = fingerprint(data.root)
    if found == (data.fingerprint or expected or found):
        return found
    if not Path(data.root).expanduser().exists() and "://" not in data.root:
        raise UsageError(f"data.root={data.root} does not exist.")
    if not old_root:
        raise UsageError(f"data.root={data.root} has the fingerprint {found}, not data.fingerprint={data.fingerprint}.")
    same_place = Path(old_root).expanduser().resolve() == Path(data.root).expanduser().resolve()
    difference = "whose files have changed since" if same_place else f"and data.root={data.root} holds other data"
    raise UsageError(
        f"{folder} holds a run on the data in {old_root}, {difference}. For a new run, choose another --workdir. "
        f"To go on with this run on the changed data, add --config.data.fingerprint={found}."
    )


def check_ranking(folder: object, task: Task, progress: Mapping[str, Any]) -> None:
    """Scores of two kinds cannot be ranked together."""
    saved, given = (progress["metric"], progress["higher_is_better"]), (task.metric, task.higher_is_better)
    if progress["ranking"] and saved != given:
        was, now = (f"the {'highest' if higher else 'lowest'} {metric}" for metric, higher in (saved, given))
        raise UsageError(
            f"{folder} keeps the checkpoint with {was}, and these test.* settings ask for {now}. "
            "Resume with the earlier ones, and pass the new ones to --mode=eval."
        )


def continued_record(
    record: RunRecord, saved: SavedRun, checkpoint: Checkpoint, task: Task, config: ConfigDict
) -> RunRecord:
    """Returns the record of a run that goes on from `checkpoint`, with the checkpoints that must now be kept for good.

    These are a finished model, those that an earlier `checkpoint.keep_every` promised, and the best ones of a ranking
    that starts anew because later scores will not be comparable with theirs.
    """
    kept, length = set(record.kept_steps), _length_key(saved.config)
    if checkpoint.progress.get("finished", config[length] > saved.config[length]):  # Format 1 does not say.
        kept.add(checkpoint.step)
    if period := saved.config.checkpoint.keep_every:
        kept.update(step for step in saved.steps if step % period == 0)

    scoring_keys = ["data.split", "test.*", *(key for key in task.may_change_on_resume if isinstance(key, ScoringKey))]
    scoring_keys += ["data.fingerprint"] if saved.config.data.fingerprint else []
    changed = [key for key in _changed_keys(saved.config, config) if matches(key, scoring_keys)]
    free_keys = [key for key in task.may_change_on_resume if type(key) is str]
    changed = [key for key in changed if not matches(key, free_keys)]
    if changed and (best := [step for step, _ in ranking(checkpoint.progress)]):
        log.info("%s changed, so the ranking starts anew. The best so far, step %d, is kept.", changed[0], best[0])
        return replace(record, kept_steps=sorted({*kept, *best}), ranked_after=checkpoint.step)
    return replace(record, kept_steps=sorted(kept))


def without_outdated_scores(progress: dict[str, Any], record: RunRecord, config: ConfigDict) -> dict[str, Any]:
    """Drops what a checkpoint remembers of evaluations, if their data or settings have changed since."""
    if progress.get("ranked_after", 0) == record.ranked_after:
        return progress
    outdated = ["StopEarly", *(["ReduceOnPlateau"] if config.plateau.metric.startswith("eval/") else [])]
    return progress | {
        "ranking": [],
        "hooks": {name: x for name, x in progress["hooks"].items() if name not in outdated},
    }
