"""`report.html`: a self-contained page with a run's scores, charts, pictures, checkpoints and config."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from jaxtrain.config.loading import flatten
from jaxtrain.data.images import list_pictures
from jaxtrain.paths import write_atomically
from jaxtrain.reports.charts import draw_charts, draw_timelines
from jaxtrain.reports.gains import gains_by_case, initial_score
from jaxtrain.reports.plots import MARK_LETTERS, Mark
from jaxtrain.storage.checkpoint_manager import CheckpointManager

_MAX_KINDS_PER_SECTION = 6
_MAX_STEPS_PER_KIND = 4
_THUMBNAIL_SIZE = (900, 900)
_MAX_TEXT_LENGTH = 300


def write_page(
    checkpoints: CheckpointManager, name: str, status: str, step: int, steps: int, marks: Sequence[Mark]
) -> None:
    """Writes the page of a run that is at `step` of `steps`. Scores and pictures that a rollback undid are left out.

    `status` is a word for what the run is doing, such as "Training" or "Finished".
    """
    folder = checkpoints.folder
    rows = folder.read_metrics()
    summary = folder.read_summary()
    if summary.get("step", 0) > step:
        summary = {}
    initial = initial_score(rows, summary)
    marks = [mark for mark in marks if mark.first <= step]
    page = render_template(
        "report.html",
        name=name,
        step=step,
        steps=steps,
        status=status,
        written=datetime.now().astimezone(),
        summary=summary,
        latest={key: value for row in rows for key, value in row.items()},
        initial=initial,
        gains=[] if initial is None else gains_by_case(folder, summary),
        charts=draw_charts(rows, summary, marks),
        marks=marks,
        mark_letters=MARK_LETTERS,
        timelines=draw_timelines(summary),
        pictures=dict(_pictures_over_time(folder.path / "pictures", step)),
        checkpoints=_checkpoint_scores(checkpoints, rows, summary),
        config=flatten(folder.read_config()),
    )
    write_atomically(folder.page, page.encode(errors="backslashreplace"))


def render_template(file_name: str, /, **values: Any) -> str:
    """Fills a template of this package. All values are escaped."""
    return _TEMPLATES.get_template(file_name).render(**values)


def _pictures_over_time(folder: Path, last_step: int) -> Iterator[tuple[str, dict[int, bytes]]]:
    """Yields the first few kinds of picture in each section, each with thumbnails by step. Files are `KIND_STEP`."""
    sections: dict[str, dict[str, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
    for path in list_pictures(folder):
        kind, _, step = path.relative_to(folder).with_suffix("").as_posix().rpartition("_")
        section = kind.partition("/")[0]
        if step.isdecimal() and int(step) <= last_step and not kind.startswith("history/"):
            sections[section][kind][int(step)] = path
    for kinds in sections.values():
        for kind, files in list(kinds.items())[:_MAX_KINDS_PER_SECTION]:
            with suppress(OSError):  # A kill may have cut a file short.
                yield kind, {step: _thumbnail(files[step]) for step in _spread_evenly(sorted(files))}


def _spread_evenly(steps: list[int]) -> list[int]:
    """Returns a few evenly spaced steps, including the first and the last."""
    indices = np.linspace(len(steps) - 1, 0, _MAX_STEPS_PER_KIND).round().astype(int)
    return [steps[index] for index in np.unique(indices)]


def _thumbnail(path: Path) -> bytes:
    encoded = BytesIO()
    with Image.open(path) as image:
        image.thumbnail(_THUMBNAIL_SIZE)
        image.save(encoded, "WEBP", quality=80, method=0)
    return encoded.getvalue()


def _checkpoint_scores(
    checkpoints: CheckpointManager, rows: list[dict[str, Any]], summary: dict[str, Any]
) -> dict[int, float | None]:
    """Returns each checkpoint's score by its step, including the checkpoints that only the mirror has."""
    scores = {row["step"]: row.get(f"eval/{summary.get('metric')}") for row in rows}
    steps = sorted(int(path.name) for path in checkpoints.paths())
    return {step: scores.get(step) for step in steps}


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.4g}"
    return "-" if value is None else _shorten(value)


def _shorten(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…"


_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("jaxtrain.reports", ""), autoescape=True)
_TEMPLATES.filters |= {
    "format_value": _format_value,
    "shorten": _shorten,
    "base64": lambda data: b64encode(data).decode(),
}
