"""Configs: the engine's defaults, loading by file or name, and overrides."""

import math
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.errors import UsageError, require_choice, unknown


def base_config() -> ConfigDict:
    """The keys that the engine reads. A recipe's config starts from these and adds its own."""
    return ConfigDict(
        dict(
            task="",  # `module:function` or `file.py:function`, which takes the config and returns a Task.
            follows="",  # The `--config` of the stage whose weights this one is meant to start from.
            seed=0,
            steps=1000,
            stop_at=0,  # End at this step without rescaling any schedule; 0 runs all steps.
            batch_size=8,  # Over all devices and micro-batches.
            accumulate=1,
            precision="auto",
            parallel="shard_map",
            log_every=20,
            eval_every=0,  # 0: only at the end; -1: never.
            picture_every=0,  # Likewise.
            optimizer=dict(
                name="adamw",
                lr=1e-3,
                weight_decay=0.0,
                decay_vectors=False,  # Whether biases and norm scales decay too.
                clip=0.0,  # Largest global gradient norm; 0: no clipping.
                betas=[0.9, 0.999],
                epsilon=1e-8,
                momentum=0.9,
                nesterov=True,
                frozen=[],  # Patterns of parameter names.
                groups=dict(),  # Name -> dict(match=[patterns], lr_scale=..., weight_decay=...).
            ),
            schedule=dict(name="cosine", warmup_ratio=0.05, min_lr=0.0, power=0.9, restarts=1),
            ema=dict(ratio=0.0),  # The average's horizon as a share of `steps`; 0 keeps none.
            loss_scale=dict(initial=65536.0, growth=2.0, backoff=0.5, interval=2000, ceiling=0.0),
            checkpoint=dict(
                every=1000,
                keep=3,  # Of the latest, besides the best.
                keep_every=0,  # Also save and keep for good the multiples of this step.
                mirror="",  # A folder or bucket that gets a copy of the run after each save.
            ),
            divergence=dict(patience=20, rollbacks=3),  # Skipped steps in a row before a rollback; 0: never.
            profile=dict(after=10, steps=0),  # Capture a profiler trace of so many steps.
            data=dict(
                root="",
                threads=2,
                workers=0,  # Processes that load instead of the threads, for hosts with many cores.
                max_unreadable=0.05,  # The share of examples that may be replaced.
            ),
        )
    )


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, ConfigDict | Mapping) else {prefix + key: value}
    return flat


def choose_presets(presets: str, **kinds: Collection[str]) -> list[str]:
    """From comma-separated names in any order, the one chosen of each kind, or "" where none is."""
    names = [name.strip() for name in presets.split(",") if name.strip()]
    for name in names:
        require_choice("preset", name, [valid for kind in kinds.values() for valid in kind])
    chosen = {kind: [name for name in dict.fromkeys(names) if name in valid] for kind, valid in kinds.items()}
    for kind, rivals in chosen.items():
        if len(rivals) > 1:
            raise UsageError(f"The presets {' and '.join(rivals)} each name a {kind}. Choose one.")
    return [rivals[0] if rivals else "" for rivals in chosen.values()]


def _shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent  # The wheel holds configs/ inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config that `FILE.py[:presets]` or `NAME[:presets]` names, with `overrides` by dotted key."""
    source, _, presets = spec.partition(":")
    path = Path(source)
    if path.suffix != ".py":
        require_choice("config", source, _shipped_configs())
        path = _shipped_configs()[source]
    if not path.is_file():
        raise UsageError(f"There is no config file {path}. Shipped configs: {', '.join(_shipped_configs())}.")
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UsageError(f"{path} is not a config: it defines no get_config(preset).")
    return with_overrides(get_config(presets), overrides or {})


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A locked copy with the given keys set. Text is read as the type that the key holds."""
    config, current = ConfigDict(config.to_dict()), flatten(config)
    for key, value in overrides.items():
        if key not in current:
            raise unknown("config key", key, current)
        config.update_from_flattened_dict({key: _parse(key, value, current[key]) if isinstance(value, str) else value})
    return config.lock()


def _parse(key: str, text: str, current: Any) -> Any:
    try:
        if isinstance(current, bool):
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if isinstance(current, list):
            items = [item.strip(" '\"") for item in text.strip(" []()").split(",")]
            return [_parse(key, item, current[0] if current else "") for item in items if item]
        value = type(current)(text)
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(text)
        return value
    except (KeyError, TypeError, ValueError):
        kinds = {bool: "true or false", int: "a whole number", float: "a finite number"}
        raise UsageError(f"{key} must be {kinds.get(type(current), 'like it is now')}, not {text!r}.") from None


def require_bounds(config: ConfigDict, bounds: Mapping[str, tuple[float, float]]) -> None:
    """Refuses a number, or a list holding one, outside its key's inclusive bounds."""
    for key, (low, high) in bounds.items():
        values = config[key] if isinstance(config[key], list) else [config[key]]
        if not values or not all(low <= value <= high for value in values):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"{key} must be {allowed}, not {config[key]}.")
