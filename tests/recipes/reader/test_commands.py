"""Data files, and training, scoring and answering as a user does."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.engine.build import build
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.recipes.reader import pretrained
from jaxtrain.recipes.reader.corpus import list_split
from jaxtrain.recipes.reader.encoding import RowEncoder
from jaxtrain.recipes.reader.questions import Corpus, Passage, Question
from tests.support import named_noise, read_rows, real_data

PASSAGES = [(10, "fox", "It wears a  red hat."), (11, "eel", "It eats a blue leaf."), (12, None, "A [SEP] is text.")]
QUESTIONS = [
    {
        "id": 1,
        "question": "=What does the fox wear?",
        "answers": "red hat",
        "gt_index": 10,
        "predicted_indices": [11, 10],
    },
    {
        "id": 2,
        "question": "What does the eel eat?",
        "answers": ["blue leaf"],
        "gt_index": 11,
        "predicted_indices": [12],
    },
    {"id": 3, "question": "Who?", "answers": ["who"], "predicted_indices": [10, 11, 12]},
]
LINES = "".join(json.dumps(question) + "\n" for question in QUESTIONS)


def retrieved(root, text=LINES):
    root.mkdir(exist_ok=True)
    with closing(sqlite3.connect(root / "wiki #1?.db")) as store, store:
        store.execute("CREATE TABLE paragraphs (id PRIMARY KEY, raw_document_title, raw_paragraph_context)")
        store.executemany("INSERT INTO paragraphs VALUES (?, ?, ?)", PASSAGES)
    for split in ("train", "dev"):
        (root / f"nq-open_{split}.jsonl").write_bytes(text.encode())
    return root


def data_of(root):
    return jaxtrain.load_config("reader:smoke", {"data.root": str(root)}).data


def test_lines_as_people_save_them_and_the_gold_passage_only_in_training(tmp_path):
    saved = "\ufeff" + LINES.replace("\n", "\r\n \r\n")
    clean, other = (
        list_split(data_of(retrieved(tmp_path / name, text)), "val") for name, text in (("a", LINES), ("b", saved))
    )
    assert [x[1:] for x in clean.questions] == [x[1:] for x in other.questions]
    assert [[x.passage_ids(2, training) for x in clean.questions[:2]] for training in (True, False)] == [
        [[10, 11], [11, 12]],
        [[11, 10], [12]],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "Why?", ', " is not JSON"),
        ("[1]", " must hold one object"),
        ('{"question": "Why?"}', " needs a question and a list of predicted_indices"),
        ('{"question": "Why?", "predicted_indices": "10"}', " needs a question and a list"),
        ('{"id": 9, "question": "Why?", "predicted_indices": [10, 99]}', ": .* has no passage with the id 99"),
        ('{"id": 1, "question": "Why?", "predicted_indices": []}', ": .* line 1 has the id '1' too"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(jaxtrain.UsageError, match=f"train.jsonl, line 4{message}"):
        list_split(data_of(retrieved(tmp_path, LINES + line)), "train")


def test_which_file_is_which_split(tmp_path):
    def sizes(*splits, **settings):
        data = data_of(tmp_path)
        data.update(settings)
        return [len(list_split(data, split).questions) for split in splits]

    (retrieved(tmp_path) / "dev_hard.jsonl").write_text(LINES.splitlines()[0])
    assert sizes("train", "dev_hard") == [3, 1]
    with pytest.raises(jaxtrain.UsageError, match="could each be the split 'val'"):
        sizes("val")
    (tmp_path / "dev_hard.jsonl").rename(tmp_path / "test.jsonl")
    (tmp_path / "nq-open_dev.jsonl").unlink()
    assert sizes("train", "val", "all") == [2, 1, 3]
    assert sizes("train", split="test") == [3]
    (tmp_path / "nq-open_train.jsonl").unlink()
    assert sizes("all", train_split="all") == [1]


def test_scoring_needs_neither_training_data_nor_an_encoder(tmp_path, capsys):
    (retrieved(tmp_path) / "nq-open_train.jsonl").unlink()
    (tmp_path / "predictions.json").write_text('{"1": "a red hat", "2": "", "3": ""}')
    flags = [f"--config.data.root={tmp_path}", f"--input={tmp_path}", "--config.model.pretrained=/nowhere"]
    assert main(["--mode=score", "--config=reader:published", *flags]) == 0
    assert "exact_match 0.3333" in capsys.readouterr().out


def test_unknown_words_match_only_their_own_spelling(tmp_path):
    _, config = build(jaxtrain.load_config("reader:smoke", {"data.root": str(retrieved(tmp_path))}))
    corpus = Corpus([], lambda id: Passage(id, "", "Ismail Gizouli met Hoesung Lee."), "squad")
    [row] = RowEncoder(config).encode_question(
        corpus, Question("", "1", "Who?", ["hoesung Lee"], None, [0]), training=True
    )
    assert [row.span_text(*span) for span in row.spans] == ["Hoesung Lee"]


def test_a_missing_store_is_not_created(tmp_path):
    data = data_of(retrieved(tmp_path))
    data.store = str(tmp_path / "other.db")
    with pytest.raises(jaxtrain.UsageError, match="Cannot open the passage store"):
        list_split(data, "train")
    assert not (tmp_path / "other.db").exists()


def test_squads_predictions_score_as_by_its_own_script(tmp_path):
    root = real_data("squad")
    flags = [
        f"--config.data.root={root}",
        f"--input={root}/predictions-bert-ensemble.json",
        f"--output={tmp_path}/a.json",
    ]
    assert main(["--mode=score", "--config=reader", *flags]) == 0
    scores = json.loads((tmp_path / "a.json").read_text())
    assert [scores[key] for key in ("questions", "normalisation")] == [1190, "squad"]
    assert [scores["exact_match"], scores["F1"]] == pytest.approx([0.7487, 0.8632], abs=5e-5)


@pytest.mark.parametrize(("split_version", "article_counts"), [(1, (38, 10)), (2, (37, 11))])
def test_squads_articles_are_held_out_whole(split_version, article_counts):
    data = data_of(real_data("squad"))
    data.split_version = split_version
    training, held_out = ({x.topic for x in list_split(data, split).questions} for split in ("train", "val"))
    assert (len(training), len(held_out)) == article_counts
    assert not training & held_out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It starts from an encoder's folder, which is gone by the time that it resumes."""
    folder = tmp_path_factory.mktemp("reader")
    root, encoder, workdir = retrieved(folder / "data"), folder / "encoder", folder / "run"
    task, config = build(jaxtrain.load_config("reader:smoke", {"data.root": str(root)}))
    shape = pretrained.parse_architecture(config.model.architecture)
    keys = ("vocab_size", "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    encoder.mkdir()
    settings = dict(zip(keys, shape, strict=False), model_type="bert", max_position_embeddings=512)
    (encoder / "config.json").write_text(json.dumps(settings))
    pretrained.unpack_tokenizer(config.model.tokenizer).save(str(encoder / "tokenizer.json"))
    tensors = named_noise(variable_shapes(task))
    safetensors.numpy.save_file(
        {name.replace("transformer.", "bert."): x for name, x in tensors.items()}, encoder / "model.safetensors"
    )
    command = [
        "--config=reader:smoke",
        f"--workdir={workdir}",
        f"--config.data.root={root}",
        f"--config.model.pretrained={encoder}",
    ]
    assert main([*command, "--config.stop_at=2", "--config.debug_every=2"]) == 0  # Two devices share each question.
    shutil.rmtree(encoder)
    assert main(command) == 0
    return workdir


def answers(run, output, *flags):
    assert main(["--mode=predict", f"--workdir={run}", f"--output={output}", *flags]) == 0
    return [json.loads(line)["spans"] for line in (output / "answers.jsonl").read_text().splitlines()]


@pytest.mark.xdist_group("reader")
def test_unanswerable_questions_are_counted_and_text_stays_text(run):
    last = read_rows(run)[-1]
    assert last["data/skipped_questions"] >= 10
    assert last["eval/answerable"] == pytest.approx(1 / 3)
    first, *_ = csv.DictReader((run / "evaluations" / "000030.csv").read_text().splitlines())
    assert (first["question"], first["prediction"], first["answer_titles"]) == (
        "'=What does the fox wear?",
        "red hat",
        '["fox"]',
    )


@pytest.mark.xdist_group("reader")
def test_spans_are_cut_from_their_passages_whatever_the_padding(run, tmp_path):
    found, texts = answers(run, tmp_path), {id: text for id, _, text in PASSAGES}
    assert all(texts[x["passage"]][x["start"] : x["end"]] == x["text"] != "" for own in found for x in own)
    assert [len(own) for own in found] == [42, 28, 50]
    padded = answers(
        run, tmp_path, "--config.data.least_length=100", "--config.test.batch_size=1", "--config.test.max_words=2"
    )
    for ours, theirs in zip(found[:2], padded, strict=False):
        short = [x for x in ours if len(x["text"].split()) <= 2]
        assert [x["text"] for x in short] == [x["text"] for x in theirs]
        np.testing.assert_allclose(*([x["score"] for x in own] for own in (short, theirs)), atol=1e-3)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("batch_size=6", "It counts passages"),
        ("accumulate=2", "would split a question's"),
        ("test.metric=dev/F1", "lacks dev"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, capsys, flag, message):
    assert main(["--config=reader:smoke", f"--workdir={tmp_path}", f"--config.{flag}"]) == 2
    assert message in capsys.readouterr().err
