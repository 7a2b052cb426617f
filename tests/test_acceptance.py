"""The acceptance command, as it runs on a CPU."""

import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def accept(table, *flags):
    command = [sys.executable, ROOT / "benchmarks/acceptance.py", f"--output={table}", *flags]
    status = subprocess.run(command).returncode
    return status, [line.split(" | ")[:2] for line in table.read_text().splitlines()[4:]]


def test_a_part_of_each_kind_passes(tmp_path):
    parts = ["operations", "bf16", "resume", "aott"]
    assert accept(tmp_path / "table.md", f"--parts={','.join(parts)}") == (0, [[f"| {x}", "passed"] for x in parts])


def test_it_goes_on_past_a_failure(tmp_path):
    outcome = accept(tmp_path / "table.md", "--parts=fp16,deaott", "--set=no_such_key=1")
    assert outcome == (1, [["| fp16", "FAILED"], ["| deaott", "FAILED"]])
