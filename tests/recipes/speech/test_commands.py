"""Audio files and manifests, and training, scoring and transcribing as a user does."""

import json

import numpy as np
import pytest
import soundfile

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.engine.build import build, make_loader
from jaxtrain.recipes.speech.audio import read_audio
from jaxtrain.recipes.speech.corpus import list_split
from jaxtrain.weights.files import read_tensors
from jaxtrain.weights.torch_layout import to_torch
from tests.support import read_rows, real_data


def tone(seconds, rate=8000):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "depth", "gains"),
    [
        ("a.wav", 44_100, "PCM_24", [1.5, 0.5]),
        ("a.flac", 16_000, "PCM_16", [1]),
        ("a.wav", 8000, "PCM_U8", [1] * 6),
        ("a.wav", 11_025, "FLOAT", [1]),
    ],
)
def test_any_rate_depth_and_number_of_channels_is_converted(tmp_path, name, rate, depth, gains):
    soundfile.write(tmp_path / name, np.outer(tone(0.2, rate), gains), rate, depth)
    np.testing.assert_allclose(read_audio(tmp_path / name, 8000)[50:-50], 32768 * tone(0.2)[50:-50], atol=300)


TEXTS = [(0.5, ["ah", "b"]), (0.6, ["b", "ah", "b"]), (0.05, ["ah"] * 3), (0, ["b"]), (0.4, [])]


def manifests(root, saved=str):
    """The third and the fourth are too short for their labels."""
    (root / "audio").mkdir(parents=True)
    for number, (seconds, _) in enumerate(TEXTS):
        soundfile.write(root / "audio" / f"{number}.wav", tone(seconds), 8000)
    lines = [
        json.dumps({"audio": f"audio/{n}.wav", "text": text, "duration": 9}) + "\n" for n, (_, text) in enumerate(TEXTS)
    ]
    for name, own in (("train.jsonl", lines), ("dev.json", lines), ("noisy.jsonl", lines[:1])):
        (root / name).write_bytes(saved("".join(own)).encode())
    return root


def opened(root, **overrides):
    return build(jaxtrain.load_config("speech:smoke", {"data.root": str(root), **overrides}))


def test_manifests_as_people_save_them(tmp_path):
    root = manifests(tmp_path, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n").replace("audio/", "audio\\\\"))
    assert [(x.seconds, x.text) for x in list_split(opened(root)[1].data, "val")] == TEXTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{audio: 1}", " is not JSON"),
        ('{"audio": "audio/0.wav", "text": 7}', ' needs "audio"'),
        ('{"audio": "gone.wav", "text": []}', ": There is no audio file"),
        ('{"audio": "%s", "text": []}' % ("a" * 300), ": There is no audio file"),
        ('{"audio": "dev.json", "text": []}', ": Cannot read .* as audio"),
        ('{"audio": "audio/0.wav", "text": "ah b"}', ": the text is a string"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(jaxtrain.UsageError, match=f"train.jsonl, line 6{message}"):
        opened(manifests(tmp_path, lambda text: text + line))[0].source()


def test_the_spoken_digits_keep_their_authors_split():
    _, config = opened(real_data("fsdd"))
    assert [len(list_split(config.data, split)) for split in ("train", "test")] == [300, 60]
    assert "".join(config.data.vocabulary) == "efghinorstuvwxz"


def test_batches_hold_like_lengths_in_a_new_order_each_epoch_on_any_number_of_processes():
    loader = make_loader(*opened("", **{"data.least_frames": 16, "data.generated.train": 30}))
    whole, *halves = (
        [x for x, _ in zip(loader.batches(0, *part), range(16), strict=False)] for part in ((0, 1), (0, 2), (1, 2))
    )
    first, second = ([tuple(batch.entries) for batch in epoch] for epoch in (whole[:8], whole[8:]))
    assert first != second and set(first) == set(second) and {x for batch in first for x in batch} == set(range(30))
    assert 1 < len({batch.arrays["features"].shape for batch in whole}) <= 4
    for batch, *parts in zip(whole, *halves, strict=True):
        np.testing.assert_equal(batch.arrays["features"], np.concatenate([part.arrays["features"] for part in parts]))


def test_a_best_model_by_an_unlisted_split_is_refused(tmp_path, capsys):
    assert main(["--config=speech:smoke", f"--workdir={tmp_path}", "--config.test.metric=noisy/CER"]) == 2
    assert "data.more_splits=[] lacks noisy" in capsys.readouterr().err


def test_spaces_and_accents_have_one_spelling(tmp_path):
    (manifests(tmp_path) / "train.jsonl").write_text(json.dumps({"audio": "audio/0.wav", "text": " e\u0301\xa0 a\n"}))
    assert list_split(opened(tmp_path)[1].data, "train")[0].text == "é a"


def test_a_line_in_another_encoding_is_named(tmp_path):
    with (manifests(tmp_path) / "train.jsonl").open("a", encoding="latin-1") as file:
        file.write('{"audio": "é.wav", "text": []}')
    with pytest.raises(jaxtrain.UsageError, match="as UTF-8 text"):
        opened(tmp_path)


def test_a_named_split_that_is_missing_or_damaged_is_refused_before_training(tmp_path, capsys):
    root = manifests(tmp_path / "data")
    flags = ["--config=speech:smoke", f"--config.data.root={root}", "--config.data.more_splits=clean"]
    assert main([*flags, f"--workdir={tmp_path / 'run'}"]) == 2
    assert "no utterances of the split 'clean'" in capsys.readouterr().err
    soundfile.write(cut := root / "cut.flac", tone(5), 8000)
    cut.write_bytes(cut.read_bytes()[:3000])
    (root / "clean.jsonl").write_text('{"audio": "cut.flac", "text": ["b"]}')
    assert main([*flags, f"--workdir={tmp_path / 'run'}"]) == 2
    assert "clean.jsonl, line 1: Cannot read" in capsys.readouterr().err


def test_scoring_needs_no_training_data(tmp_path, capsys):
    (manifests(tmp_path) / "train.jsonl").unlink()
    flags = [f"--config.data.root={tmp_path}", f"--input={tmp_path / 'dev.json'}"]
    assert main(["--mode=score", "--config=speech", *flags]) == 0
    assert "CER 0.0000" in capsys.readouterr().out


def test_training_on_phonemes_and_transcribing_from_the_export_alone(tmp_path, capsys):
    root, run, export = manifests(tmp_path / "data"), tmp_path / "run", tmp_path / "a.safetensors"
    flags = [f"--config.data.root={root}", "--config.data.more_splits=noisy", "--config.test.metric=noisy/CER"]
    model = ["--config=speech:smoke", "--config.model.blank=first", "--config.model.start_and_end=true"]
    assert main([*model, f"--workdir={run}", *flags, f"--config.augment.background={root}"]) == 0
    last, summary = read_rows(run)[-1], json.loads((run / "summary.json").read_text())
    assert last["data/too_short"] >= 2 * 15 and last["train/skipped"] == 0
    assert (summary["value"], summary["baseline"]) == (last["eval/noisy/CER"], 0)
    assert last["eval/noisy/gap"] == pytest.approx(last["eval/noisy/CER"] - last["eval/CER"])

    assert main(["--mode=export", f"--workdir={run}", f"--output={export}"]) == 0
    transcripts = []
    for limit in (60, 0.1):  # Longer recordings are streamed.
        predicting = [
            f"--weights={export}",
            f"--input={root}",
            f"--output={tmp_path}",
            f"--config.data.max_seconds={limit}",
        ]
        assert main(["--mode=predict", *model, *predicting]) == 0
        transcripts.append([json.loads(line) for line in (tmp_path / "transcripts.jsonl").read_text().splitlines()])
    assert transcripts[0] == [x | {"cost": pytest.approx(x["cost"], abs=1e-3)} for x in transcripts[1]]
    assert main(["--mode=score", f"--workdir={run}", f"--input={tmp_path}", f"--output={tmp_path / 'a.json'}"]) == 0
    assert json.loads((tmp_path / "a.json").read_text())["CER"] == last["eval/CER"]

    assert main(["--mode=predict", *model, "--config.model.blank=last", *predicting]) == 2
    assert "trained with model.blank=first, not last" in capsys.readouterr().err

    settings = {"data.root": str(root), "model.blank": "first", "model.start_and_end": True, "eval_every": -1}
    settings |= {"steps": 1, "optimizer.lr": 1e-9, "leave_out": ["fc.*"]}
    before = read_tensors(export)
    after = to_torch(
        jaxtrain.train(jaxtrain.load_config("speech:smoke", settings), tmp_path / "next", export).variables
    )
    changed = {name for name, x in before.items() if not np.allclose(x, after[name], atol=1e-6)}
    assert {name for name in changed if not name.startswith("conv.1.")} == {"fc.fc.weight", "fc.fc.bias"}
    assert main([*model, f"--workdir={tmp_path / 'typo'}", f"--weights={export}", "--config.leave_out=fx.*"]) == 2
    assert "'fx.*', which matches none" in capsys.readouterr().err
