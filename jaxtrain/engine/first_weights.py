"""Which `--weights` a run starts from, so that a resume neither forgets them nor pretends to take others."""

import logging
from typing import Any

from jaxtrain.errors import UsageError
from jaxtrain.paths import absolute, as_path
from jaxtrain.storage.run_record import SavedRun
from jaxtrain.weights.selection import Weights

log = logging.getLogger(__name__)


def recorded_weights(record: dict[str, Any]) -> Weights:
    return Weights(as_path(record["path"]), record["checkpoint"], record["ema"])


def first_weights_record(folder: str, saved: SavedRun | None, given: Weights | None) -> dict[str, Any] | None:
    """Returns the value of `RunRecord.weights` for a run that is started or resumed with the `given` weights."""
    recorded = saved.record.weights if saved else None
    if saved and saved.steps:
        if given:
            _require_same_weights(folder, recorded, given)
        return recorded
    if given:
        choice = {"path": str(absolute(given.path)), "checkpoint": given.checkpoint, "ema": given.ema}
        return choice | {"sha256": given.sha256()}
    if recorded and not _still_holds(recorded_weights(recorded), recorded):
        raise UsageError(
            f"{folder} has no checkpoint yet, and the weights that it started from are no longer in "
            f"{recorded['path']}. Pass --weights, or choose another --workdir to start without."
        )
    return recorded or {}


def _still_holds(weights: Weights, recorded: dict[str, Any]) -> bool:
    return weights.path.exists() and weights.sha256() == recorded["sha256"]


def _require_same_weights(folder: str, recorded: dict[str, Any] | None, given: Weights) -> None:
    if recorded is None:
        log.warning("%s resumes from its checkpoint. It is too old to say whether it started from --weights.", folder)
        return
    if recorded and str(absolute(given.path)) == recorded["path"] and not given.path.exists():
        return  # The same command still resumes after its first weights were cleared away.
    if not (recorded and _still_holds(given, recorded)):
        start = f"from other weights, which were then in {recorded['path']}" if recorded else "without --weights"
        raise UsageError(
            f"{folder} holds a run that started {start}. To start from {given.path}, choose another --workdir. "
            "To resume this run, leave out --weights."
        )
