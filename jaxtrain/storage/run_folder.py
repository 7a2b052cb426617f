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
from jaxtrain.paths import absolute, explain_bucket_errors, read_atomically, write_atomically
from jaxtrain.storage.run_record import RunRecord

FORMAT_VERSION = 2
# What training writes into a run folder, besides config.json.
RUN_FILES = (
    *("checkpoints", "metrics.jsonl", "summary.json", "report.html", "parameters.txt", "tensorboard", "pictures"),
    *("evaluations", "test_results.csv", "diagnosis.json", "gradient_flow.png", "debug"),
)
_RECORDED_PACKAGES = ("jaxtrain", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


def strict_json(value: Any, indent: int | None = None) -> str:
    """Returns standard JSON, which has null in place of NaN and infinity, with a final newline."""
    return json.dumps(_replace_non_finite(value), indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def require_known_format(origin: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(f"{origin} has format {version}; this jaxtrain reads up to {FORMAT_VERSION}. Upgrade it.")


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, strict_json(value, indent=2).encode(errors="backslashreplace"))


@dataclass(frozen=True)
class RunFolder:
    """The locations of a run's files, and the reading and writing of its config, metrics and summary."""

    path: Path

    @classmethod
    def of_weights(cls, path: Path) -> Self:
        """Returns the run that a run folder or a checkpoint folder belongs to."""
        if not path.is_dir():
            raise UsageError(f"{path} is not a run folder, so its config must be named too, such as `vos:r50_deaotl`.")
        is_checkpoint = (path / "state").is_dir()
        return cls(path.resolve().parents[1] if is_checkpoint else path)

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

    def cases_file(self, step: int) -> Path:
        return self.path / "evaluations" / f"{step:06d}.csv"

    def write_config(self, config: ConfigDict, record: RunRecord) -> None:
        installed = {package.name: package.version for package in metadata.distributions()}
        versions = {name: installed.get(name) for name in _RECORDED_PACKAGES}
        content = {"format_version": FORMAT_VERSION, "versions": versions, "run": asdict(record)}
        write_json(self.config_file, content | {"config": config.to_dict()})

    def read_config(self) -> ConfigDict:
        """Returns the config with today's keys, and with paths that hold in the current working directory."""
        config, record = self._read()
        if not record.started_from or self._moved_with_its_project(record):
            return config
        return _rebase_relative_paths(config, Path(record.started_from))

    def _moved_with_its_project(self, record: RunRecord) -> bool:
        """Returns whether the whole project was moved or copied, so that its relative paths still hold."""
        location = str(absolute(self.path))
        if location == record.folder:
            return False
        return os.path.relpath(location) == os.path.relpath(record.folder, record.started_from)

    def read_record(self) -> RunRecord:
        return self._read()[1]

    def _read(self) -> tuple[ConfigDict, RunRecord]:
        with explain_bucket_errors(self.path):
            if not self.config_file.exists():
                raise UsageError(
                    f"{self.path} is not a run folder: it has no config.json. To start a run, pass --config."
                )
            content = read_atomically(self.config_file)
        try:
            saved = json.loads(content)
            require_known_format(self.path, saved["format_version"])
            return migrate_config(saved["config"]), RunRecord(**saved.get("run", {}))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"{self.config_file} is not a run's config ({error!r}).") from error

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the rows of `metrics.jsonl`, without a last one that is still being written."""
        return list(map(json.loads, self._whole_metric_lines()))

    def _whole_metric_lines(self) -> list[bytes]:
        lines = read_atomically(self.metrics_file).splitlines(keepends=True) if self.metrics_file.exists() else []
        return [line for line in lines if line.endswith(b"\n")]

    def read_summary(self) -> dict[str, Any]:
        """Returns the content of `summary.json`, which is empty before the first evaluation."""
        try:
            return json.loads(read_atomically(self.summary_file))
        except (FileNotFoundError, ValueError):  # A power cut may leave it empty. The next evaluation writes it anew.
            return {}

    def drop_metrics_after(self, step: int) -> None:
        """Removes the rows of steps that a resumed run will take again, and a last row that was cut short."""
        kept = [line for line in self._whole_metric_lines() if json.loads(line)["step"] <= step]
        write_atomically(self.metrics_file, b"".join(kept))

    def append_metrics(self, rows: list[dict[str, Any]]) -> None:
        """Appends the rows and flushes them to disk. If that fails, none of them is left in the file."""
        size = self.metrics_file.stat().st_size
        try:
            with self.metrics_file.open("a", encoding="utf-8") as file:
                file.writelines(map(strict_json, rows))
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            os.truncate(self.metrics_file, size)
            raise


def _rebase_relative_paths(config: ConfigDict, started_from: Path) -> ConfigDict:
    """Points relative paths at what they meant where the run started, as far as that still exists."""
    if started_from == Path.cwd():
        return config
    overrides = {}
    for key, value in flatten(config).items():
        rebased = _rebase_code_reference(value, started_from)
        if rebased != value:
            overrides[key] = rebased
    for key in ("data.root", "checkpoint.mirror"):
        if config[key] and (started_from / config[key]).exists():
            overrides[key] = str(started_from / config[key])
    return with_overrides(config, overrides)


def _rebase_code_reference(value: Any, started_from: Path) -> Any:
    if isinstance(value, list):
        return [_rebase_code_reference(item, started_from) for item in value]
    if not (isinstance(value, str) and CODE_REFERENCE.search(value)):
        return value
    file = value.partition(":")[0]
    if file.endswith(".py") and (started_from / file).is_file():
        return str(started_from / value)
    return value
