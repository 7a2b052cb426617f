"""Extractive question answering with the reader of R2-D2. With no preset, this is the quick start."""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets


def defaults() -> ConfigDict:
    """Returns the published recipe for Natural Questions and TriviaQA."""
    config = base_config()
    config.update(task="jaxtrain.recipes.reader.task:make_task", steps=200_000, eval_every=20_000)
    config.batch_size = 128  # The number of passages in a step: `data.passages` times the number of questions.
    config.update(log_every=50, history=True)
    config.optimizer.update(name="adamw", lr=2e-5, weight_decay=0.01, decay_vectors=True, clip=5.0)
    config.schedule.update(name="linear", warmup_ratio=0.1)
    config.checkpoint.evaluations_from = 1000
    config.model = dict(
        # The encoder to fine-tune, as a hub name or a folder; empty trains `model.fresh` from scratch, with a
        # vocabulary of the training data's words.
        pretrained="google/electra-large-discriminator",
        fresh=dict(
            layers=2,  # The number of layers in an encoder that is trained from scratch.
            width=64,  # The hidden size of an encoder that is trained from scratch.
            heads=4,  # The number of attention heads in an encoder that is trained from scratch.
        ),
        dropout=True,  # Whether to apply dropout, at the rates in the encoder's own config.
        rematerialise=False,  # Whether to save memory by gradient checkpointing, which keeps only each layer's input.
        architecture="",  # The encoder's shape as JSON, which is filled in so that a run does not need its source.
        tokenizer="",  # The tokenizer as compressed text, which is filled in so that a run does not need its source.
    )
    config.loss = dict(
        # Whether the start, end, joint and passage scores are each marginalised over the answers separately, rather
        # than as whole spans.
        independent=True,
        auxiliary=False,  # Whether to add a loss for selecting the gold passage.
        # The probability of hard EM, which learns only the likeliest answer span, is step / hard_em_steps; 0 turns hard
        # EM off.
        hard_em_steps=0,
        hard_em_chance=1.0,  # The maximum probability that a step uses hard EM.
    )
    config.data.update(
        train_split="train",  # The split to train on, as a word in its file's name.
        val_share=0.2,  # The fraction of the articles or lines that is held out if there is no validation file.
        store="",  # The SQLite file of passages; empty uses the only one beside the questions.
        answers_key="answers",  # The key under which each JSON line has its answers.
        passages=128,  # The number of passages that are read for each question.
        titles=True,  # Whether the encoder also sees each passage's title.
        max_length=512,  # The maximum number of tokens in a passage with its question, if the encoder allows that many.
        least_length=128,  # Rows are padded to 1, 1.5, 2, 3, 4, ... times this length, and each length compiles once.
        generated=dict(
            train=5000,  # The number of synthetic training questions, used while `data.root` is empty.
            test=200,  # The number of synthetic questions in any other split, used while `data.root` is empty.
        ),
    )
    config.test = dict(
        metric="exact_match",  # The score that decides the best checkpoint: exact_match, F1, passage_match or loss.
        normalisation="",  # How answers are normalised for scoring: squad or r2d2; empty follows the data's format.
        top_k=50,  # The number of best spans that are kept for each question.
        max_words=0,  # The maximum number of words in a predicted answer; 0 means no limit.
        batch_size=32,  # The number of passages in a batch in evaluation and prediction.
    )
    return config


SHORT_RUN = {"eval_every": 0, "log_every": 20, "checkpoint.evaluations_from": 0, "test.metric": "F1"}
FROM_SCRATCH = SHORT_RUN | {"model.pretrained": "", "data.passages": 4, "data.least_length": 32}
RECIPES: dict[str, dict] = {
    # The quick start: a tiny new encoder.
    "quick": {
        **FROM_SCRATCH,
        "steps": 1500,
        "batch_size": 32,
        "optimizer.lr": 2e-3,
        "loss.auxiliary": True,
        "model.dropout": False,
    },
    # Our recipe for a CPU: fine-tuning a small encoder on each SQuAD question's own paragraph.
    "small": {
        **SHORT_RUN,
        "steps": 480,
        "eval_every": 120,
        "batch_size": 4,
        "optimizer.lr": 1e-4,
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "model.dropout": False,
        "data.passages": 1,
        "data.max_length": 384,
        "data.least_length": 192,
        "test.max_words": 15,
        "test.batch_size": 8,
    },
    "published": {},
    # A smoke test that takes seconds.
    "smoke": {
        **FROM_SCRATCH,
        "steps": 30,
        "batch_size": 4,
        "optimizer.lr": 1e-2,
        "loss.auxiliary": True,
        "loss.hard_em_steps": 40,
        "model.fresh": dict(layers=1, width=16, heads=2),
        "data.generated": dict(train=8, test=4),
        "test.batch_size": 4,
    },
}
PRESETS = tuple(RECIPES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    [recipe] = choose_presets(preset, recipe=RECIPES)
    config.update_from_flattened_dict(RECIPES[recipe or "quick"])
    return config.lock()
