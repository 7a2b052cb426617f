"""Where the tests' files are."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def reference(name):
    path = ROOT / "tests" / "reference" / name
    return json.loads(path.read_bytes()) if path.suffix == ".json" else dict(np.load(path))


def real_data(name):
    """A real data set, from the folder that JAXTRAIN_DATA names."""
    path = Path(os.environ.get("JAXTRAIN_DATA", "data")) / name
    if not path.is_dir():
        pytest.skip(f"needs the {name} data set in the folder that JAXTRAIN_DATA names")
    return path.resolve()


def read_rows(workdir):
    return [json.loads(line) for line in (Path(workdir) / "metrics.jsonl").read_text().splitlines()]


def learned(rows):
    """The rows without what depends on the machine."""
    return [{key: value for key, value in row.items() if not key.startswith(("time/", "memory/"))} for row in rows]
