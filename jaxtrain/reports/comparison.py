"""`--mode=compare`: one page with several runs' scores, the settings that differ, and their curves."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.config.loading import flatten
from jaxtrain.errors import UsageError
from jaxtrain.paths import children
from jaxtrain.reports import plots
from jaxtrain.reports.charts import Rows, curve
from jaxtrain.reports.gains import initial_score
from jaxtrain.reports.html import render_template
from jaxtrain.storage.outputs import Output
from jaxtrain.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
_MAX_DEPTH = 3
_MAX_CHARTED_RUNS = 10  # There are no more colours that a reader can tell apart.
_TRAINING_CHARTS = {"Loss": "train/loss", "Gradient norm": "train/grad_norm", "Learning rate": "train/lr"}
_RECORD_KEYS = ("data.fingerprint", "data.file_samples")
_HELD_OUT_KEYS = ("task", "data.fingerprint", "data.split", "data.val_share", "data.split_version", "data.videos")


class _Run(NamedTuple):
    name: str
    settings: dict[str, Any]
    rows: Rows
    summary: dict[str, Any]

    @property
    def step(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    @property
    def initial_score(self) -> float | None:
        return initial_score(self.rows, self.summary)

    @property
    def rank(self) -> tuple[str, float]:
        """Sorts by metric, and within that from the best latest score to none."""
        if (value := self.summary.get("value")) is None:
            return "\uffff", math.inf
        return self.summary["metric"], -value if self.summary["higher_is_better"] else value


def write_comparison(root: Path, page: Path, overwrite: bool) -> None:
    """Compares the runs below `root`. No code that their configs name is run."""
    folders = list(_find_runs(root, _MAX_DEPTH))
    runs, unreadable = [], []
    for folder in folders:
        try:
            runs.append(_read_run(root, folder))
        except (UsageError, ValueError) as error:
            unreadable.append(f"{folder.path}: {error}")
    if not runs:
        raise UsageError(" ".join([f"--input={root} holds no run folder.", *unreadable[:3]]))
    runs.sort(key=lambda run: run.rank)
    held_out = {tuple(str(run.settings.get(key)) for key in _HELD_OUT_KEYS) for run in runs if run.summary}
    with Output("compare", page, [folder.path for folder in folders], overwrite=overwrite).staged() as file:
        text = render_template(
            "comparison.html",
            name=str(root),
            runs=runs,
            differing=_differing_keys(runs),
            charts=_draw_charts(runs[:_MAX_CHARTED_RUNS]),
            colours=plots.COLOURS[:_MAX_CHARTED_RUNS],
            differ_in_data=len(held_out) > 1,
            unreadable=unreadable,
        )
        file.write_bytes(text.encode(errors="backslashreplace"))
    log.info("Wrote %s, with %d runs.", page, len(runs))


def _find_runs(folder: Path, depth: int) -> Iterator[RunFolder]:
    if (run := RunFolder(folder)).config_file.exists():
        yield run
    elif depth and folder.is_dir():
        for path in sorted(children(folder)):
            if not path.name.startswith("."):
                yield from _find_runs(path, depth - 1)


def _read_run(root: Path, folder: RunFolder) -> _Run:
    weights = (folder.read_record().weights or {}).get("path", "")
    settings = {"--weights": weights} | flatten(folder.read_config())
    name = folder.path.name if folder.path == root else str(folder.path.relative_to(root))
    return _Run(name, settings, folder.read_metrics(), folder.read_summary())


def _differing_keys(runs: Sequence[_Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _RECORD_KEYS)
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def _draw_charts(runs: Sequence[_Run]) -> dict[str, bytes]:
    """Each run has its number as its label, and the same colour in every chart."""
    scores = {run.summary["metric"]: f"eval/{run.summary['metric']}" for run in runs if run.summary}
    charts = {}
    for title, name in (scores | _TRAINING_CHARTS).items():
        curves = {str(number): curve(run.rows, name) for number, run in enumerate(runs, 1)}
        if any(steps for steps, _ in curves.values()):
            charts[title] = plots.svg_curves(curves)
    return charts
