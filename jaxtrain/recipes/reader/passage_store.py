"""R2-D2's SQLite database of passages."""

import sqlite3
from pathlib import Path
from typing import Any

from jaxtrain.errors import UsageError
from jaxtrain.recipes.reader.questions import Passage

_PASSAGE_COLUMNS = "raw_document_title, raw_paragraph_context"


class PassageStore:
    """A read-only connection to the table `paragraphs`, which the loader's threads share."""

    def __init__(self, path: Path):
        self.path = path
        uri = f"{path.resolve().as_uri()}?mode=ro"
        try:
            self._connection = sqlite3.connect(uri, uri=True, check_same_thread=False, cached_statements=0)
        except sqlite3.Error as error:
            raise UsageError(f"Cannot open the passage store {path}: {error}.") from error
        self._select(_PASSAGE_COLUMNS, [])  # A missing table or column is reported now, rather than during training.

    def missing_ids(self, ids: list[int]) -> list[int]:
        stored_ids = {int(stored_id) for [stored_id] in self._select("id", ids)}
        return sorted(set(ids) - stored_ids)

    def get_passage(self, passage_id: int) -> Passage:
        title, text = self._select(_PASSAGE_COLUMNS, [passage_id])[0]
        return Passage(passage_id, str(title or ""), str(text or ""))

    def _select(self, columns: str, ids: list[int]) -> list[Any]:
        placeholders = ",".join("?" for _ in ids)
        query = f"SELECT {columns} FROM paragraphs WHERE id IN ({placeholders})"
        try:
            return self._connection.execute(query, ids).fetchall()
        except sqlite3.Error as error:
            raise UsageError(f"Cannot read the table paragraphs of {self.path}: {error}.") from error
