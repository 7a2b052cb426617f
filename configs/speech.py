"""Speech recognition with CTC. With no preset, this is the quick start."""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets


def defaults() -> ConfigDict:
    """The recipe of speech-lite, on one device."""
    config = base_config()
    config.update(task="jaxtrain.recipes.speech.task:make_task", batch_size=22, epochs=25.0, eval_epochs=1.0)
    config.update(history=True)
    config.optimizer.update(name="sgd", lr=3e-4, nesterov=False, clip=200.0)
    config.schedule.update(name="constant", warmup_ratio=0.0)
    config.loss_scale.initial = 16.0
    config.checkpoint.epochs = 0.2
    config.features = dict(
        kind="spectrogram",  # Or log_mel or mfcc, each with two orders of differences.
        rate=16_000,  # Audio is converted to it.
        window_ms=32.0,  # The length of a frame,
        hop_ms=16.0,  # and the time between two.
        standardise=False,  # Each utterance as a whole, before each bin by the training data's statistics.
    )
    config.model = dict(
        conv=dict(  # The lists have a value for each layer.
            channels=[64, 64, 128],
            frames=[11, 11, 11],  # The kernels' sides.
            bins=[41, 21, 21],
            frame_strides=[1, 1, 1],
            bin_strides=[2, 2, 1],
            bin_padding=[20, 10, 10],
            pad_time=True,  # Once, by as much as the kernels take off.
            batch_norm=True,
        ),
        rnn=dict(kind="lstm", width=1024, layers=5, bidirectional=False),  # Or gru or tanh.
        dropout=0.4,  # Its rate.
        blank="last",  # Or first.
        start_and_end=False,  # Two more labels, round every text.
        shared_bn=False,  # BatchNorm takes its statistics over all devices.
    )
    config.loss = dict(reduction="mean")  # Or sum, over the batch. The rate and the clip go with it.
    config.data.update(
        train_split="train",  # What is trained on.
        val_share=0.15,  # The share of the utterances that is held out if there is only a training manifest.
        vocabulary=[],  # Empty: the training texts' labels.
        unit="",  # Texts are strings of `character`s or lists of `label`s; empty: as the training data's are.
        max_seconds=60.0,  # The longest utterance in a data set.
        least_frames=128,  # Utterances are padded to 1, 1.5, 2, 3, 4, ... times this, and each length compiles once.
        threads=8,
        generated=dict(train=2000, test=100),  # Used while `root` is empty.
    )
    config.augment = dict(
        normal=True,  # Draw from a normal distribution that is cut to each range, and not from a uniform one.
        voice_chance=0.5,  # Of the next three together.
        tempo=[0.8, 1.2],  # The range of its factor,
        gain_db=[-5.0, 5.0],  # of the change in loudness,
        pitch_cents=[-250.0, 250.0],  # and of that in pitch.
        white_chance=0.5,  # Of white noise,
        snr_db=[15.0, 50.0],  # this far below the speech.
        background="",  # A folder of recordings to mix in.
        background_chance=0.5,  # That one is.
        background_level=[0.0, 0.5],  # Relative to the speech.
        # SpecAugment. One of the lists' policies gives the widest masks, and how many of each kind there are.
        spectrum=dict(chance=0.5, bins=[30, 15, 10], frames=[18, 9, 6], masks=[1, 2, 3], warp=20),
    )
    config.test = dict(
        metric="CER",  # Or WER or loss. SPLIT/CER takes that of one of `data.more_splits`.
        beam=3,  # 0: greedy.
        batch_size=8,  # In evaluation and prediction.
    )
    return config


def conv(
    channels: list[int], kernel: tuple[int, int], frame_strides: list[int], bin_strides: list[int], padded: bool
) -> dict:
    lists = dict(channels=channels, frame_strides=frame_strides, bin_strides=bin_strides)
    lists |= {
        key: [x] * len(channels)
        for key, x in zip(("frames", "bins", "bin_padding"), (*kernel, padded * (kernel[1] // 2)), strict=True)
    }
    return {f"model.conv.{key}": value for key, value in (lists | dict(pad_time=padded)).items()}


# Ours: a small network on telephone-quality sound, and a short run of AdamW.
ON_A_CPU = conv([16, 16], (5, 9), [2, 1], [2, 2], padded=True) | {
    "model.rnn": dict(kind="gru", width=128, layers=2, bidirectional=True),
    "model.dropout": 0.1,
    "features.rate": 8000,
    "features.window_ms": 20.0,
    "features.hop_ms": 10.0,
    "epochs": 0.0,
    "eval_epochs": 0.0,
    "checkpoint.epochs": 0.0,
    "batch_size": 16,
    "optimizer.name": "adamw",
    "optimizer.lr": 3e-3,
    "optimizer.weight_decay": 0.05,
    "optimizer.clip": 5.0,
    "schedule.name": "cosine",
    "schedule.warmup_ratio": 0.1,
    "data.least_frames": 64,
    "data.threads": 2,
    "augment.spectrum": dict(chance=0.5, bins=[12, 8], frames=[8, 4], masks=[1, 2], warp=4),
}
# The generated letters are tones, which a change of pitch would turn into one another.
TONES = ON_A_CPU | {"augment.pitch_cents": [0.0, 0.0], "augment.spectrum.chance": 0.0, "data.least_frames": 96}
TONES |= {"model.rnn.bidirectional": False, "model.rnn.width": 64}
RECIPES: dict[str, dict] = {
    "quick": TONES | {"steps": 300},
    "small": ON_A_CPU | {"steps": 1500},
    "published": {},
    "timit": conv([32, 32], (5, 32), [2, 1], [2, 1], padded=False)
    | {"model.conv.batch_norm": False, "model.rnn": dict(kind="gru", width=256, layers=4, bidirectional=True)}
    | {"features.window_ms": 20.0, "features.hop_ms": 10.0, "batch_size": 8, "epochs": 200.0, "test.beam": 0}
    | {"optimizer.lr": 1e-3, "optimizer.momentum": 0.0}
    | {f"augment.{key}": 0.0 for key in ("voice_chance", "white_chance", "spectrum.chance")},
    # A check of seconds that everything runs.
    "smoke": TONES
    | conv([4], (3, 5), [2], [4], padded=True)
    | {
        "steps": 30,
        "batch_size": 4,
        "optimizer.lr": 2e-2,
        "model.shared_bn": True,
        "data.generated": dict(train=16, test=4),
    }
    | {"model.rnn.layers": 1, "model.rnn.width": 16, "test.batch_size": 4},
}
PRESETS = tuple(RECIPES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    [recipe] = choose_presets(preset, recipe=RECIPES)
    config.update_from_flattened_dict(RECIPES[recipe or "quick"])
    return config.lock()
