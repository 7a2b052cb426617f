"""Manifests whose lines are segments, and recordings that are cut short."""

import json

import numpy as np
import pytest
import soundfile

from jaxtrain import UsageError, load_config
from jaxtrain.recipes.speech.corpus import list_split
from tests.support import CASES

RATE = 8000


def listed(root, split="train"):
    return list_split(load_config("speech:smoke", {"data.root": str(root)}).data, split)


def write_corpus(root, suffix="wav", **keys):
    soundfile.write(root / f"a.{suffix}", np.random.default_rng(0).uniform(-0.5, 0.5, 3 * RATE), RATE)
    for split in ("train", "val"):
        (root / f"{split}.jsonl").write_text(json.dumps({"audio": f"a.{suffix}", "text": "a"} | keys))
    return root


@pytest.mark.parametrize("case", ["offsets", "nemo"])
def test_each_segment_gets_its_own_second(case):
    root = CASES / "manifest-segments" / case
    samples, rate = soundfile.read(root / "long.flac", dtype="int16")
    np.testing.assert_array_equal([utterance.read(rate) for utterance in listed(root)], samples.reshape(3, rate))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"start": 1, "end": 2}, '"start" is not followed'),
        ({"offset": 2.5, "duration": 1}, "has no segment from 2.5 to 3.5 s"),
        ({"offset": "soon"}, '"offset" must be a number'),
        ({"duration": 1}, '"duration" is 1, but a.wav lasts 3.00 s'),
    ],
)
def test_a_segment_that_cannot_be_followed_is_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=f"train.jsonl, line 1: .*{message}"):
        listed(write_corpus(tmp_path, **keys))


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_a_recording_that_is_cut_short_is_refused(tmp_path, suffix):
    file = write_corpus(tmp_path, suffix) / f"a.{suffix}"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(UsageError, match=f"a.{suffix}"):
        listed(tmp_path)[0].read(RATE)
