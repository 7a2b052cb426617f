"""What `--weights`, `--checkpoint` and `--noema` select."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtrain.config.loading import flatten
from jaxtrain.config.migrations import migrate_config
from jaxtrain.errors import UsageError, require_choice
from jaxtrain.paths import as_path, is_remote, write_atomically
from jaxtrain.storage.checkpoint import DamagedCheckpoint, ranking, read_checkpoint
from jaxtrain.storage.checkpoint_manager import saved_steps
from jaxtrain.storage.run_folder import RunFolder, require_known_format
from jaxtrain.trees import Tensors, Variables, named_leaves
from jaxtrain.weights.files import read_metadata, read_tensors
from jaxtrain.weights.torch_layout import from_torch, misfits, refuse_extra_tensors, to_torch, torch_name

log = logging.getLogger(__name__)


def saved_checkpoints(workdir: str | Path) -> list[int]:
    """The steps that a run folder has checkpoints of, in order. A run that has not started has none."""
    return saved_steps(RunFolder(as_path(workdir)).checkpoints)


@dataclass(frozen=True)
class Weights:
    path: Path  # A run folder, a checkpoint folder or a file.
    checkpoint: str = "latest"  # Of a run folder: `latest`, `best` or a step.
    ema: bool = True

    def load(
        self,
        shapes: Variables,
        optional: Mapping[str, Any],
        replaceable: Collection[str] = (),
        adapt: Callable[[Tensors], Tensors] = dict,
    ) -> tuple[Variables, str]:
        """Variables of the given shapes, and words that say which weights they are.

        A `replaceable` tensor that is missing or of another size is left out, and the others come by dotted name.
        """
        tensors, origin = self.read()
        tensors = adapt(tensors)
        if skipped := misfits(shapes, tensors, replaceable):
            log.warning("%s has no fit for these, so they start anew: %s.", origin, ", ".join(map(torch_name, skipped)))
        wanted = {name: leaf for name, leaf in named_leaves(shapes).items() if name not in skipped}
        variables = from_torch(wanted if skipped else shapes, tensors, origin, optional)
        refuse_extra_tensors(shapes, tensors, origin, replaceable)
        log.info("Weights: %s.", origin)
        return variables, origin

    def settings(self) -> dict[str, Any]:
        """Those of the run that made the weights, by dotted key, where it left them."""
        self._require_existence()
        if not self.path.is_dir():
            with _on_this_machine(self.path) as file:
                metadata = read_metadata(file)
            return _export_settings(self.path, metadata) if metadata.get("producer") == "jaxtrain" else {}
        folder = RunFolder.of_weights(self.path)
        return flatten(folder.read_config()) if folder.config_file.exists() else {}

    def sha256(self) -> str:
        """Returns a digest of the tensors, which is the same for a run and for its export."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.read()[0].items()):
            digest.update(f"{name}{tensor.shape}".encode())
            digest.update(tensor.tobytes())
        return digest.hexdigest()

    def _require_existence(self) -> None:
        if not self.path.exists():
            raise UsageError(f"There are no weights at {self.path}. Pass --weights or a trained run's --workdir.")

    def read(self) -> tuple[Tensors, str]:
        """All tensors, and words that say which weights they are."""
        self._require_existence()
        is_checkpoint = (self.path / "state").is_dir()
        if self.checkpoint != "latest" and (is_checkpoint or self.path.is_file()):
            raise UsageError(f"--checkpoint={self.checkpoint} chooses within a run folder, and {self.path} is not one.")
        if self.path.is_file():
            return _read_file(self.path), str(self.path)
        try:
            checkpoint = read_checkpoint(self.path if is_checkpoint else self._chosen_checkpoint())
        except DamagedCheckpoint as damage:
            raise UsageError(f"{damage} Choose another with --checkpoint=STEP.") from damage
        if self.ema and (averaged := checkpoint.variables(averaged=True)):
            return to_torch(averaged), f"{checkpoint.path} (EMA)"
        return to_torch(checkpoint.variables(averaged=False)), f"{checkpoint.path} (not averaged)"

    def _chosen_checkpoint(self) -> Path:
        folder = RunFolder(self.path).checkpoints
        steps = [str(step) for step in saved_checkpoints(self.path)]
        if not steps:
            raise UsageError(f"{self.path} holds no checkpoint. Pass --weights or a trained run's --workdir.")
        require_choice("--checkpoint", self.checkpoint, ["latest", "best", *steps])
        if self.checkpoint != "best":
            return folder / (steps[-1] if self.checkpoint == "latest" else self.checkpoint)
        if not (ranked := ranking(read_checkpoint(folder / steps[-1]).progress)):
            raise UsageError(f"{self.path} has no best checkpoint, because it was never evaluated.")
        if (best := str(ranked[0][0])) not in steps:
            raise UsageError(f"The best checkpoint of {self.path}, step {best}, is gone. It has {', '.join(steps)}.")
        return folder / best


@contextmanager
def _on_this_machine(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        local = Path(scratch, path.name) if is_remote(path) else path
        if is_remote(path):
            write_atomically(local, path)
        yield local


def _export_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        require_known_format(path, int(metadata["format_version"]))
        return flatten(migrate_config(json.loads(metadata["config"])))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"The config in the metadata of {path} is damaged ({error!r}).") from error


def _read_file(path: Path) -> Tensors:
    with _on_this_machine(path) as local:
        if (metadata := read_metadata(local)).get("producer") == "jaxtrain":
            _export_settings(path, metadata)  # Refuses a newer format.
        return read_tensors(local)
