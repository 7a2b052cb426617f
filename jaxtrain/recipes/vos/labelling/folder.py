"""The folder that `--mode=label` fills. Several processes may share it, and any of them may be killed.

A video is drafted in a hidden folder, and is finished once its frames have been moved into place. Nothing that is
finished is written again, so a user may correct its masks.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.data.images import list_folders, list_frames, read_frame, write_picture
from jaxtrain.data.text import read_json
from jaxtrain.errors import UsageError
from jaxtrain.paths import HIDDEN_PREFIXES, children, remove_tree, write_atomically
from jaxtrain.recipes.vos.data.layouts.folders import LABEL_RECORDS
from jaxtrain.reports.drawing import overlay_masks, tile_rows
from jaxtrain.reports.html import render_template
from jaxtrain.storage.locks import lock_folder
from jaxtrain.storage.run_folder import write_json

_PICTURED_FRAMES = 6


class LabelledFolder:
    def __init__(self, path: Path):
        self.path = path
        self.page = path / "index.html"
        self._records = path / LABEL_RECORDS
        self._drafts = path / ".drafts"
        visible = [entry for entry in children(path) if not entry.name.startswith(HIDDEN_PREFIXES)]
        if path.is_file() or (visible and not self._records.is_dir()):
            raise UsageError(f"--output={path} exists, and --mode=label did not make it. Choose a new folder.")

    def is_finished(self, name: str) -> bool:
        return (self.path / "frames" / name).is_dir()

    def record(self, name: str) -> dict[str, Any]:
        """Returns how a video was labelled, or nothing if the user has put it there."""
        file = self._records / f"{name}.json"
        return read_json(file) if file.is_file() else {}

    @contextmanager
    def claim(self, name: str) -> Iterator[Path | None]:
        """Yields an empty folder to draft a video in, or None if it is finished or another process has it."""
        self._records.mkdir(parents=True, exist_ok=True)
        draft = self._drafts / name / "draft"
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_folder(draft.parent))
            except UsageError:
                yield None
                return
            masks = self.path / "masks" / name
            if masks.exists() and not self.is_finished(name):
                if not (draft / "frames").is_dir():
                    raise UsageError(f"{masks} has lost its frames. To label that video again, delete it too.")
                self._move(draft, "frames", name)  # A process was killed between its two moves.
            remove_tree(draft)
            yield None if self.is_finished(name) else draft
            remove_tree(draft)

    def finish(self, name: str, draft: Path, record: Mapping[str, Any]) -> None:
        """Records a video and, if it has any object that was kept, moves it into place."""
        write_json(self._records / f"{name}.json", record)
        if any(not row["dropped"] for row in record["objects"]):
            write_picture(self._records / f"{name}.jpg", _draw_overlays(draft))
            self._move(draft, "masks", name)
            self._move(draft, "frames", name)

    def _move(self, draft: Path, kind: str, name: str) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        (draft / kind).rename(self.path / kind / name)

    def write_page(self) -> None:
        names = [folder.name for folder in list_folders(self.path / "frames")]
        videos = {name: record for name in names if (record := self.record(name))}
        page = render_template("labels.html", videos=videos, pictures=LABEL_RECORDS)
        write_atomically(self.page, page.encode(errors="backslashreplace"))


def _draw_overlays(draft: Path) -> np.ndarray:
    frames = list_frames(draft / "frames")
    shown = [frames[round(index)] for index in np.linspace(0, len(frames) - 1, _PICTURED_FRAMES)]
    masks = [np.asarray(Image.open(draft / "masks" / f"{frame.stem}.png")) for frame in shown]
    return tile_rows([[overlay_masks(read_frame(frame), mask) for frame, mask in zip(shown, masks, strict=True)]])
