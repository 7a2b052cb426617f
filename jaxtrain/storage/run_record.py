"""What a run knows about itself besides its config. It is stored in `config.json`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ml_collections import ConfigDict


@dataclass(frozen=True)
class RunRecord:
    """A run's identity and history. The defaults describe a run of format 1, which recorded none of this."""

    id: str = ""  # A random id that tells this run's mirror from another run's. Copies of a run share it.
    folder: str = ""  # The absolute path or the address where it last trained.
    host: str = ""  # The machine on which it last trained.
    started_from: str = ""  # The working directory that the config's relative paths refer to.
    # The `path`, `checkpoint`, `ema` and `sha256` of --weights. Empty if there were none, and None if unknown.
    weights: dict[str, Any] | None = None
    kept_steps: list[int] = field(default_factory=list)  # Checkpoints that rotation never deletes.
    ranked_after: int = 0  # Evaluations up to this step used other data or settings than the later ones.


class SavedRun(NamedTuple):
    """What a run folder or its mirror holds."""

    config: ConfigDict
    record: RunRecord
    steps: list[int]  # The steps that have a checkpoint, in ascending order.
