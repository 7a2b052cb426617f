"""Finding and loading the weights that `--weights`, `--checkpoint` and `--noema` select."""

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
from jaxtrain.storage.checkpoint import DamagedCheckpoint, read_checkpoint, read_ranking
from jaxtrain.storage.checkpoint_manager import saved_steps
from jaxtrain.storage.run_folder import RunFolder, require_known_format
from jaxtrain.trees import Tensors, Variables, named_leaves
from jaxtrain.weights.files import read_metadata, read_tensors
from jaxtrain.weights.torch_layout import from_torch, mismatched_variables, refuse_extra_tensors, to_torch, torch_name

log = logging.getLogger(__name__)


def saved_checkpoints(workdir: str | Path) -> list[int]:
    """Lists the checkpoints of a run.

    Args:
      workdir: a run folder, or the address of one in a bucket.

    Returns:
      The steps that have a complete checkpoint, in ascending order. A run that has not started has none.

    Example:
      >>> import jaxtrain
      >>> jaxtrain.saved_checkpoints("runs/not_started")
      []
    """
    return saved_steps(RunFolder(as_path(workdir)).checkpoints)


@dataclass(frozen=True)
class Weights:
    """A choice of trained weights, as `--weights`, `--checkpoint` and `--noema` make it. Creating one reads nothing.

    For example, `train(config, workdir, Weights(Path("runs/earlier"), "best"))` fine-tunes a run's best checkpoint.

    Attributes:
      path: a run folder, a checkpoint folder, a safetensors file or a PyTorch checkpoint.
      checkpoint: which checkpoint of a run folder to use: `latest`, `best`, or a step as a string.
      ema: whether to use a checkpoint's EMA of the weights, if it has one.
    """

    path: Path
    checkpoint: str = "latest"
    ema: bool = True

    def load(
        self,
        shapes: Variables,
        optional: Mapping[str, Any],
        replaceable: Collection[str] = (),
        adapt: Callable[[Tensors], Tensors] = dict,
    ) -> tuple[Variables, str]:
        """Loads the weights as a model's Flax variables, and refuses weights that do not fit the model.

        Args:
          shapes: the model's variables, or their shapes.
          optional: tensors (globs) that may be absent, with the value that each is then filled with.
          replaceable: tensors (globs) that are left out if they are missing, surplus or of another size.
          adapt: a function applied to the tensors first, for example to rename them.

        Returns:
          The variables, and a description of where they came from. If a variable was left out, the others are returned
          as a flat dict by dotted name.
        """
        tensors, origin = self.read()
        tensors = adapt(tensors)
        template = shapes
        if skipped := mismatched_variables(shapes, tensors, replaceable):
            log.warning("%s has no fit for these, so they start anew: %s.", origin, ", ".join(map(torch_name, skipped)))
            template = {name: leaf for name, leaf in named_leaves(shapes).items() if name not in skipped}
        variables = from_torch(template, tensors, origin, optional)
        refuse_extra_tensors(shapes, tensors, origin, replaceable)
        log.info("Weights: %s.", origin)
        return variables, origin

    def settings(self) -> dict[str, Any]:
        """Returns the config of the run that made the weights, by dotted key, or {} if they come without one."""
        self._require_existence()
        if not self.path.is_dir():
            with _local_copy(self.path) as file:
                metadata = read_metadata(file)
            return _export_settings(self.path, metadata) if metadata.get("producer") == "jaxtrain" else {}
        folder = RunFolder.of_weights(self.path)
        return flatten(folder.read_config()) if folder.config_file.exists() else {}

    def sha256(self) -> str:
        """Returns a digest of the tensors, which is the same for a run and for its export."""
        digest = hashlib.sha256()
        tensors, _ = self.read()
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name}{tensor.shape}".encode())
            digest.update(tensor.tobytes())
        return digest.hexdigest()

    def _require_existence(self) -> None:
        if not self.path.exists():
            raise UsageError(f"There are no weights at {self.path}. Pass --weights or a trained run's --workdir.")

    def read(self) -> tuple[Tensors, str]:
        """Returns all tensors, with PyTorch's names and layouts, and a description of where they came from."""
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
        if self.checkpoint == "latest":
            return folder / steps[-1]
        if self.checkpoint != "best":
            return folder / self.checkpoint

        ranking = read_ranking(read_checkpoint(folder / steps[-1]).progress)
        if not ranking:
            raise UsageError(f"{self.path} has no best checkpoint, because it was never evaluated.")
        best, _ = ranking[0]
        if str(best) not in steps:
            raise UsageError(f"The best checkpoint of {self.path}, step {best}, is gone. It has {', '.join(steps)}.")
        return folder / str(best)


@contextmanager
def _local_copy(path: Path) -> Iterator[Path]:
    """Yields a temporary copy of a file in a bucket, and a local file as it is."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, path.name)
        write_atomically(copy, path)
        yield copy


def _export_settings(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        require_known_format(path, int(metadata["format_version"]))
        return flatten(migrate_config(json.loads(metadata["config"])))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"The config in the metadata of {path} is damaged ({error!r}).") from error


def _read_file(path: Path) -> Tensors:
    with _local_copy(path) as file:
        metadata = read_metadata(file)
        if metadata.get("producer") == "jaxtrain":
            _export_settings(path, metadata)  # This refuses an export in a newer format.
        return read_tensors(file)
