"""The files of a run folder."""

import json
import math
import os
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from ml_collections import ConfigDict

from jaxtrain.config.code import CODE_REFERENCE
from jaxtrain.config.loading import flatten, with_overrides
from jaxtrain.config.migrations import migrate_config
from jaxtrain.errors import UsageError
from jaxtrain.paths import absolute, write_atomically
from jaxtrain.storage.run_record import RunRecord

FORMAT_VERSION = 2
# What training writes into a run folder, besides config.json.
RUN_FILES = (
    *("checkpoints", "metrics.jsonl", "summary.json", "report.html", "parameters.txt", "tensorboard", "pictures"),
    *("evaluations", "test_results.csv", "diagnosis.json", "gradient_flow.png", "debug"),
)
_RECORDED_PACKAGES = ("jaxtrain", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON with null for numbers that are not finite."""

    def cleaned(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: cleaned(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(cleaned, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(cleaned(value), indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def require_known_format(origin: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{origin} has format {version}; this jaxtrain reads up to {FORMAT_VERSION}. Upgrade it.")


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, strict_json(value, indent=2).encode(errors="backslashreplace"))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of_weights(cls, path: Path) -> Self:
        """The run that a run folder or a checkpoint folder belongs to."""
        if not path.is_dir():
            raise UsageError(f"{path} is not a run folder, so its config must be named too, such as `vos:r50_deaotl`.")
        return cls(path.resolve().parents[1] if (path / "state").is_dir() else path)

    @property
    def config_file(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def page(self) -> Path:
        return self.path / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def write_config(self, config: ConfigDict, record: RunRecord) -> None:
        installed = {package.name: package.version for package in metadata.distributions()}
        versions = {name: installed.get(name) for name in _RECORDED_PACKAGES}
        content = {"format_version": FORMAT_VERSION, "versions": versions, "run": asdict(record)}
        write_json(self.config_file, content | {"config": config.to_dict()})

    def read_config(self) -> ConfigDict:
        """Returns the config with today's keys, and with paths that hold in the current working directory."""
        config, record = self._read()
        if not record.started_from:
            return config
        # A project that was moved or copied as a whole has its own files at the same relative paths.
        here = str(absolute(self.path))
        moved_along = here != record.folder and os.path.relpath(here) == os.path.relpath(
            record.folder, record.started_from
        )
        return config if moved_along else _relocated(config, Path(record.started_from))

    def read_record(self) -> RunRecord:
        return self._read()[1]

    def _read(self) -> tuple[ConfigDict, RunRecord]:
        if not self.config_file.is_file():
            raise UsageError(f"{self.path} is not a run folder: it has no config.json. To start a run, pass --config.")
        try:
            saved = json.loads(self.config_file.read_bytes())
            require_known_format(self.path, saved["format_version"])
            return migrate_config(saved["config"]), RunRecord(**saved.get("run", {}))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"{self.config_file} is not a run's config ({error!r}).") from error

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.metrics_file.read_bytes().splitlines()]

    def read_summary(self) -> dict[str, Any]:
        """Empty before the first evaluation."""
        try:
            return json.loads(self.summary_file.read_bytes())
        except (FileNotFoundError, ValueError):  # A power cut may leave it empty. The next evaluation writes it anew.
            return {}

    def drop_metrics_after(self, step: int) -> None:
        """Removes the rows of steps that a resumed run will take again, and a last row that was cut short."""
        lines = self.metrics_file.read_bytes().splitlines(keepends=True) if self.metrics_file.exists() else []
        kept = [line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= step]
        write_atomically(self.metrics_file, b"".join(kept))

    def append_metrics(self, rows: list[dict[str, Any]]) -> None:
        """All of them, on the disk, or none."""
        size = self.metrics_file.stat().st_size
        try:
            with self.metrics_file.open("a", encoding="utf-8") as file:
                file.writelines(map(strict_json, rows))
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(self.metrics_file, size)
            raise


def _relocated(config: ConfigDict, started_from: Path) -> ConfigDict:
    """Points relative paths at what they meant where the run started, as far as that still exists."""
    if started_from == Path.cwd():
        return config

    def code_at_start(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(code_at_start, value))
        if not (isinstance(value, str) and CODE_REFERENCE.search(value)):
            return value
        file = value.partition(":")[0]
        is_elsewhere = file.endswith(".py") and (started_from / file).is_file()
        return str(started_from / value) if is_elsewhere else value

    moved = {key: new for key, value in flatten(config).items() if (new := code_at_start(value)) != value}
    for key in ("data.root", "checkpoint.mirror"):
        if config[key] and (started_from / config[key]).exists():
            moved[key] = str(started_from / config[key])
    return with_overrides(config, moved)
