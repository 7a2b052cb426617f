"""The run folder of a command without `--workdir`: repeating a command finds its run, and a sweep gets one each."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.loading import flatten
from jaxtrain.engine import resume
from jaxtrain.engine.build import unresolved_task
from jaxtrain.errors import UsageError, join_first_few
from jaxtrain.paths import children
from jaxtrain.storage.run_folder import RunFolder

_MAX_SUFFIX_LENGTH = 100


def default_workdir(
    base: Path, preset: ConfigDict, config: ConfigDict, overridden: Collection[str], training: bool
) -> Path:
    """Appends to `base` the overrides that change what is learned, unless an existing run is meant.

    `preset` is the config without its overrides.
    """
    task = unresolved_task(config)
    defining = sorted(key for key in overridden if not resume.may_change(task, key))
    suffix = "".join(f"_{key}={_as_text(config[key])}" for key in defining if config[key] != preset[key])
    named = base.with_name(base.name + _as_file_name(suffix))
    if _is_run(named):
        return named
    if training:
        goes_on = _is_run(base) and not resume.conflicting_keys(RunFolder(base).read_config(), config, defining)
        return base if goes_on else named
    # Other modes may leave such overrides out, or have their own, as `model.image_size` is for a prediction.
    candidates = [base] if _is_run(base) else _runs_with_overrides(base, flatten(config))
    if len(candidates) > 1:
        raise UsageError(f"This config has the runs {join_first_few(map(str, candidates))}. Name one as --workdir.")
    return candidates[0] if candidates else named


def _is_run(folder: Path) -> bool:
    return RunFolder(folder).config_file.exists()


def _runs_with_overrides(base: Path, keys: Collection[str]) -> list[Path]:
    prefixes = tuple(f"{base.name}_{key}=" for key in keys)
    return sorted(path for path in children(base.parent) if path.name.startswith(prefixes) and _is_run(path))


def _as_text(value: Any) -> str:
    return "+".join(map(str, value)) if isinstance(value, list) else str(value)


def _as_file_name(text: str) -> str:
    """A digest keeps texts apart that lose characters here."""
    safe = re.sub(r"[^\w.=+-]", "-", text, flags=re.ASCII)[:_MAX_SUFFIX_LENGTH]
    return text if safe == text else f"{safe}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"
