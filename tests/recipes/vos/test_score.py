import json

import numpy as np
import pytest

from jaxtrain.cli import main
from jaxtrain.data.masks import write_mask
from tests.support import real_data


def score(root, predictions, output):
    flags = [f"--config.data.root={root}", f"--input={predictions}", f"--output={output}"]
    return main(["--mode=score", "--config=vos", *flags])


def test_osvos_gets_its_published_scores(tmp_path):
    root = real_data("DAVIS-scoring")
    assert score(root, root / "results/osvos", tmp_path / "scores.json") == 0
    found = json.loads((tmp_path / "scores.json").read_text())["per_object"]
    published = json.loads((root / "results/osvos_published.json").read_text())
    assert found.keys() == published.keys()
    for name, scores in published.items():
        assert [found[name][key] for key in "JF"] == pytest.approx([float(scores[key]) for key in "JF"], abs=0.001)


@pytest.fixture
def truth(tmp_path):
    (tmp_path / "ImageSets/2017").mkdir(parents=True)
    (tmp_path / "ImageSets/2017/val.txt").write_bytes(b"\xef\xbb\xbflong\r\n\r\nshort\r\n")
    for video, length in (("long", 4), ("short", 2)):
        for time in range(length):
            write_mask(tmp_path / f"Annotations/480p/{video}/{time}.png", np.eye(8))
    return tmp_path


def test_a_video_too_short_to_score_is_reported(truth):
    assert score(truth, truth, truth / "scores.json") == 0
    scores = json.loads((truth / "scores.json").read_text())
    assert (scores["J&F"], list(scores["per_object"]), scores["unscored"]) == (1, ["long_1"], ["short"])


def test_a_missing_or_misshaped_prediction_is_named(truth, capsys):
    write_mask(truth / "mine/long/1.png", np.eye(12))
    assert score(truth, truth / "mine", truth / "scores.json") == 2
    assert "missing: " + str(truth / "mine/long/2.png") in capsys.readouterr().err
    write_mask(truth / "mine/long/2.png", np.eye(8))
    assert score(truth, truth / "mine", truth / "scores.json") == 2
    assert "1.png has 12x12 pixels" in capsys.readouterr().err
