"""Extractive question answering with the reader of R2-D2. With no preset, this is the quick start."""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets


def defaults() -> ConfigDict:
    """The published recipe for Natural Questions and TriviaQA."""
    config = base_config()
    config.update(task="jaxtrain.recipes.reader.task:make_task", steps=200_000, eval_every=20_000)
    config.batch_size = 128  # In passages: `data.passages` times the questions of a step.
    config.update(log_every=50, history=True)
    config.optimizer.update(name="adamw", lr=2e-5, weight_decay=0.01, decay_vectors=True, clip=5.0)
    config.schedule.update(name="linear", warmup_ratio=0.1)
    config.checkpoint.evaluations_from = 1000
    config.model = dict(
        pretrained="google/electra-large-discriminator",  # A hub name or a folder; empty: `fresh`, on the data's words.
        fresh=dict(layers=2, width=64, heads=4),  # An encoder that starts from nothing.
        dropout=True,  # At the encoder's own rates.
        rematerialise=False,  # Keep only each layer's input for the backward pass.
        architecture="",  # These two are filled in from `pretrained`, so that a run stands without it.
        tokenizer="",  # Packed into text.
    )
    config.loss = dict(
        independent=True,  # The start, the end, the pair and the passage need not be those of one answer.
        auxiliary=False,  # Also learn to select the gold passage.
        hard_em_steps=0,  # The chance of learning only the likeliest answer is the step over this; 0: never.
        hard_em_chance=1.0,  # Its ceiling.
    )
    config.data.update(
        train_split="train",  # What is trained on.
        val_share=0.2,  # Of the articles or lines, where there is no file to validate on.
        store="",  # The SQLite file of passages; empty: the one beside the questions.
        answers_key="answers",  # Where a line of JSON has its answers.
        passages=128,  # For each question.
        titles=True,  # The encoder sees each passage's title.
        max_length=512,  # In tokens, if the encoder allows so many.
        least_length=128,  # Rows are padded to 1, 1.5, 2, 3, 4, ... times this, and each length compiles once.
        generated=dict(train=5000, test=200),  # Used while `root` is empty.
    )
    config.test = dict(
        metric="exact_match",  # Or F1, passage_match or loss.
        normalisation="",  # Of answers: squad or r2d2; empty: that of the data's format.
        top_k=50,  # Answers that are kept for a question.
        max_words=0,  # In an answer; 0: no limit.
        batch_size=32,  # Passages.
    )
    return config


SHORT = {"eval_every": 0, "log_every": 20, "checkpoint.evaluations_from": 0, "test.metric": "F1"}
FRESH = SHORT | {"model.pretrained": "", "data.passages": 4, "data.least_length": 32}
RECIPES: dict[str, dict] = {
    "quick": FRESH
    | {"steps": 1500, "batch_size": 32, "optimizer.lr": 2e-3, "loss.auxiliary": True, "model.dropout": False},
    # Ours: a small encoder on SQuAD's own paragraphs, for a CPU.
    "small": SHORT
    | {"model.pretrained": "sentence-transformers/all-MiniLM-L6-v2", "steps": 480, "optimizer.lr": 1e-4}
    | {"data.passages": 1, "batch_size": 4, "data.max_length": 384, "data.least_length": 192, "model.dropout": False}
    | {"test.max_words": 15, "test.batch_size": 8},
    "published": {},
    # A check of seconds that everything runs.
    "smoke": FRESH
    | {"steps": 30, "batch_size": 4, "optimizer.lr": 1e-2, "loss.auxiliary": True, "loss.hard_em_steps": 40}
    | {"model.fresh": dict(layers=1, width=16, heads=2), "data.generated": dict(train=8, test=4), "test.batch_size": 4},
}
PRESETS = tuple(RECIPES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    [recipe] = choose_presets(preset, recipe=RECIPES)
    config.update_from_flattened_dict(RECIPES[recipe or "quick"])
    return config.lock()
