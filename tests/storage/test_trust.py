"""A saved config runs only code that this user has named or agreed to."""

import json
import shutil

import pytest

from jaxtrain.cli import main
from tests import toy
from tests.support import ROOT

MARKING = "from pathlib import Path\nPath('ran').touch()\n\ndef f(task, config):\n    return task\n"


@pytest.fixture(autouse=True)
def _a_new_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "theirs.py").write_text(MARKING)


def download(folder, recipe, key, value):
    saved = json.loads((ROOT / f"tests/reference/format-1/configs/{recipe}.json").read_text())
    *path, name = key.split(".")
    section = saved["config"]
    for part in path:
        section = section[part]
    section[name] = value
    (folder / "download").mkdir()
    (folder / "download/config.json").write_text(json.dumps(saved))


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("vos", "task", "theirs.py:f"),
        ("vos", "task", "theirs.f"),
        ("vos", "extend", ["theirs:f"]),
        ("vos", "extend", ["theirs.py"]),
        ("vos", "extend", {"theirs:f": 1}),
        ("vos", "optimizer.remap", "theirs.py:f"),
        ("classify", "model.name", "theirs:f"),
        ("classify", "data.test_transforms", ["resize", "theirs.py:f=1"]),
        ("deblur", "flow.config", "theirs.py"),
        ("invert", "judge.overrides.extend", "['theirs:f']"),
    ],
)
def test_no_key_of_a_downloaded_run_runs_code(tmp_path, capsys, recipe, key, value):
    download(tmp_path, recipe, key, value)
    for flags in (["--mode=eval", "--weights=download"], ["--workdir=download"]):
        assert main(flags) == 2
    assert main(["--mode=config", "--workdir=download"]) == 0
    assert "theirs" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_agreeing_to_a_file_inside_a_download_holds_for_its_content(tmp_path):
    download(tmp_path, "vos", "extend", ["download/theirs.py:f"])
    shutil.move("theirs.py", "download")

    def runs(*flags):
        (tmp_path / "ran").unlink(missing_ok=True)
        main(["--mode=eval", "--weights=download", *flags])
        return (tmp_path / "ran").exists()

    assert [runs(), runs("--allow_code"), runs()] == [False, True, True]
    (tmp_path / "download/theirs.py").write_text(MARKING + "# Another download.\n")
    assert not runs()


def test_a_users_own_run_resumes_after_an_edit_and_from_another_folder(tmp_path, monkeypatch):
    assert main([f"--config={toy.__file__}", "--config.extend=theirs.py:f", "--config.stop_at=1", "--workdir=run"]) == 0
    (tmp_path / "theirs.py").write_text(MARKING + "# Edited.\n")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "theirs.py").write_text("raise SystemExit('Another project has a file of this name.')")
    monkeypatch.chdir(elsewhere)
    assert main(["--workdir=../run", "--config.stop_at=2"]) == 0
    assert (elsewhere / "ran").exists()
