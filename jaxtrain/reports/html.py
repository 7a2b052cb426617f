"""`report.html`: one page that shows a run, with everything inside it."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator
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
from jaxtrain.reports.charts import charts
from jaxtrain.storage.checkpoint_manager import CheckpointManager

_PICTURED_KINDS, _PICTURED_STEPS, _THUMBNAIL = 6, 4, (900, 900)
_LONGEST_TEXT = 300


def write_page(checkpoints: CheckpointManager, name: str, state: str, step: int, steps: int) -> None:
    """`state` is a word for what the run is doing. What it has undone, past `step`, is left out."""
    folder = checkpoints.folder
    rows, summary = folder.read_metrics(), folder.read_summary()
    summary = summary if summary.get("step", 0) <= step else {}
    latest = {key: value for row in rows for key, value in row.items()}
    page = _TEMPLATES.get_template("report.html").render(
        name=name,
        step=step,
        steps=steps,
        state=state,
        written=datetime.now().astimezone(),
        summary=summary,
        latest=latest,
        charts=charts(rows, summary),
        pictures=dict(_pictures_over_time(folder.path / "pictures", step)),
        checkpoints=_checkpoint_scores(checkpoints, rows, summary),
        config=flatten(folder.read_config()),
    )
    write_atomically(folder.page, page.encode(errors="backslashreplace"))


def _pictures_over_time(folder: Path, last: int) -> Iterator[tuple[str, dict[int, bytes]]]:
    """The first few kinds of each section, each from its first step to its last."""
    sections: dict[str, dict[str, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
    for path in list_pictures(folder):
        kind, _, step = path.relative_to(folder).with_suffix("").as_posix().rpartition("_")
        if step.isdecimal() and int(step) <= last and not kind.startswith("history/"):
            sections[kind.partition("/")[0]][kind][int(step)] = path
    for kinds in sections.values():
        for kind, files in list(kinds.items())[:_PICTURED_KINDS]:
            shown = np.array(sorted(files))[np.linspace(len(files) - 1, 0, _PICTURED_STEPS).round().astype(int)]
            with suppress(OSError):  # A kill may have cut a file short.
                yield kind, {step: _thumbnail(files[step]) for step in np.unique(shown).tolist()}


def _thumbnail(path: Path) -> bytes:
    with Image.open(path) as image:
        image.thumbnail(_THUMBNAIL)
        image.save(encoded := BytesIO(), "WEBP", quality=80, method=0)
    return encoded.getvalue()


def _checkpoint_scores(
    checkpoints: CheckpointManager, rows: list[dict[str, Any]], summary: dict[str, Any]
) -> dict[int, float | None]:
    """Their scores by their steps, with those that only the mirror has."""
    scores = {row["step"]: row.get(f"eval/{summary.get('metric')}") for row in rows}
    return {int(path.name): scores.get(int(path.name)) for path in checkpoints.paths()[::-1]}


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.4g}"
    return "-" if value is None else _shortened(value)


def _shortened(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("jaxtrain.reports", ""), autoescape=True)
_TEMPLATES.filters |= {"shown": _shown, "shortened": _shortened, "base64": lambda data: b64encode(data).decode()}
