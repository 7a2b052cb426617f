"""Speech recognition with CTC. With no preset, this is the quick start."""

from ml_collections import ConfigDict

from jaxtrain import base_config
from jaxtrain.config import choose_presets


def defaults() -> ConfigDict:
    """Returns the recipe of speech-lite, for one device."""
    config = base_config()
    config.update(task="jaxtrain.recipes.speech.task:make_task", batch_size=22, epochs=25.0, eval_epochs=1.0)
    config.update(history=True)
    config.optimizer.update(name="sgd", lr=3e-4, nesterov=False, clip=200.0)
    config.schedule.update(name="constant", warmup_ratio=0.0)
    config.loss_scale.initial = 16.0
    config.checkpoint.epochs = 0.2
    config.features = dict(
        kind="spectrogram",  # The input features: spectrogram, or log_mel or mfcc with deltas and delta-deltas.
        rate=16_000,  # The sample rate in Hz to which all audio is resampled.
        window_ms=32.0,  # The length of a frame, in milliseconds.
        hop_ms=16.0,  # The time between the starts of two frames, in milliseconds.
        # Whether each utterance is first standardised as a whole. Each bin is always standardised by the training
        # data's statistics.
        standardise=False,
    )
    config.model = dict(
        conv=dict(
            channels=[64, 64, 128],  # The number of output channels of each convolution.
            frames=[11, 11, 11],  # Each convolution's kernel size in time.
            bins=[41, 21, 21],  # Each convolution's kernel size in frequency.
            frame_strides=[1, 1, 1],  # Each convolution's stride in time.
            bin_strides=[2, 2, 1],  # Each convolution's stride in frequency.
            bin_padding=[20, 10, 10],  # Each convolution's padding at both ends of the frequency axis.
            pad_time=True,  # Whether an utterance is padded once in time, by as much as all convolutions remove.
            batch_norm=True,  # Whether BatchNorm follows each convolution.
        ),
        rnn=dict(
            kind="lstm",  # The recurrent cell: lstm, gru or tanh.
            width=1024,  # The hidden size of each recurrent layer.
            layers=5,  # The number of recurrent layers.
            bidirectional=False,  # Whether the recurrent layers run in both directions, which rules out streaming.
        ),
        dropout=0.4,  # The dropout rate after each convolution and between the recurrent layers.
        blank="last",  # Whether CTC's blank is the first or the last class.
        start_and_end=False,  # Whether every text is enclosed in a start label and an end label.
        shared_bn=False,  # Whether BatchNorm is synchronised across devices.
    )
    config.loss = dict(
        # How the batch's losses are combined: mean or sum. The learning rate and the gradient clipping must suit it.
        reduction="mean",
    )
    config.data.update(
        train_split="train",  # The split to train on, which is the name of its manifest.
        val_share=0.15,  # The fraction of the utterances that is held out if there is only a training manifest.
        vocabulary=[],  # The labels that the model can output; empty takes those of the training texts.
        unit="",  # Whether texts are strings (character) or lists (label); empty follows the training data.
        max_seconds=60.0,  # The longest utterance that a split may have. `predict` streams a longer recording.
        least_frames=128,  # Utterances are padded to 1, 1.5, 2, 3, 4, ... times this, and each length compiles once.
        threads=8,
        generated=dict(
            train=2000,  # The number of synthetic training utterances, used while `data.root` is empty.
            test=100,  # The number of synthetic utterances in any other split, used while `data.root` is empty.
        ),
    )
    config.augment = dict(
        normal=True,  # Whether values in the `augment` ranges are drawn from a truncated normal instead of uniformly.
        voice_chance=0.5,  # The probability of changing an utterance's tempo, gain and pitch together.
        tempo=[0.8, 1.2],  # The range of the factor by which the tempo changes.
        gain_db=[-5.0, 5.0],  # The range of the gain, in decibels.
        pitch_cents=[-250.0, 250.0],  # The range of the pitch shift, in hundredths of a semitone.
        white_chance=0.5,  # The probability of adding white noise.
        snr_db=[15.0, 50.0],  # The range of the signal-to-noise ratio of the white noise, in decibels.
        background="",  # A folder of recordings to mix in as background noise; empty adds none.
        background_chance=0.5,  # The probability of mixing in a recording from `augment.background`.
        background_level=[0.0, 0.5],  # The range of the background's RMS amplitude, relative to the speech's.
        spectrum=dict(
            chance=0.5,  # The probability of applying SpecAugment, with one of its policies chosen at random.
            bins=[30, 15, 10],  # Each SpecAugment policy's limit on the width of a frequency mask, in bins.
            frames=[18, 9, 6],  # Each SpecAugment policy's limit on the width of a time mask, in frames.
            masks=[1, 2, 3],  # Each SpecAugment policy's number of frequency masks, and of time masks.
            warp=20,  # The largest shift of SpecAugment's time warp, in frames; 0 turns the warp off.
        ),
    )
    config.test = dict(
        # The score that decides the best checkpoint: CER, WER or loss. A form such as SPLIT/CER takes it from one of
        # `data.more_splits`.
        metric="CER",
        beam=3,  # The width of the beam search; 0 decodes greedily.
        batch_size=8,  # The batch size in evaluation and prediction.
    )
    return config


def conv_layers(
    channels: list[int], kernel: tuple[int, int], frame_strides: list[int], bin_strides: list[int], padded: bool
) -> dict:
    """Returns the overrides for convolutions that share one kernel size (frames, bins)."""
    frames, bins = kernel
    bin_padding = bins // 2 if padded else 0
    return {
        "model.conv.channels": channels,
        "model.conv.frames": [frames] * len(channels),
        "model.conv.bins": [bins] * len(channels),
        "model.conv.frame_strides": frame_strides,
        "model.conv.bin_strides": bin_strides,
        "model.conv.bin_padding": [bin_padding] * len(channels),
        "model.conv.pad_time": padded,
    }


# Our settings for a CPU: a small network on telephone-quality audio, and a short run of AdamW.
ON_A_CPU = {
    **conv_layers([16, 16], kernel=(5, 9), frame_strides=[2, 1], bin_strides=[2, 2], padded=True),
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
# The settings for the synthetic data, whose letters are tones.
TONES = {
    **ON_A_CPU,
    "model.rnn.bidirectional": False,
    "model.rnn.width": 64,
    "data.least_frames": 96,
    "augment.pitch_cents": [0.0, 0.0],  # A pitch shift would turn one letter into another.
    "augment.spectrum.chance": 0.0,
}
RECIPES: dict[str, dict] = {
    "quick": TONES | {"steps": 300},
    "small": ON_A_CPU | {"steps": 1500, "eval_every": 300},
    "published": {},
    # The TIMIT model of awni/speech, which is trained without augmentation.
    "timit": {
        **conv_layers([32, 32], kernel=(5, 32), frame_strides=[2, 1], bin_strides=[2, 1], padded=False),
        "model.conv.batch_norm": False,
        "model.rnn": dict(kind="gru", width=256, layers=4, bidirectional=True),
        "features.window_ms": 20.0,
        "features.hop_ms": 10.0,
        "batch_size": 8,
        "epochs": 200.0,
        "optimizer.lr": 1e-3,
        "optimizer.momentum": 0.0,
        "augment.voice_chance": 0.0,
        "augment.white_chance": 0.0,
        "augment.spectrum.chance": 0.0,
        "test.beam": 0,
    },
    # A smoke test that takes seconds.
    "smoke": {
        **TONES,
        **conv_layers([4], kernel=(3, 5), frame_strides=[2], bin_strides=[4], padded=True),
        "steps": 30,
        "batch_size": 4,
        "optimizer.lr": 2e-2,
        "model.shared_bn": True,
        "model.rnn.layers": 1,
        "model.rnn.width": 16,
        "data.generated": dict(train=16, test=4),
        "test.batch_size": 4,
    },
}
PRESETS = tuple(RECIPES)


def get_config(preset: str = "") -> ConfigDict:
    config = defaults()
    [recipe] = choose_presets(preset, recipe=RECIPES)
    config.update_from_flattened_dict(RECIPES[recipe or "quick"])
    return config.lock()
