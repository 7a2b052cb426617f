"""CTC, features and the network beside outside truth; decoding, padding and streaming against their definitions."""

from collections import defaultdict
from functools import cache, partial
from itertools import groupby, product

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import jaxtrain
from jaxtrain.config.settings import settings_from
from jaxtrain.engine.build import unresolved_task
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.engine.task import Context
from jaxtrain.recipes.speech import augment, decode, losses
from jaxtrain.recipes.speech.features import FeatureSettings, compute_features
from jaxtrain.recipes.speech.inference import Stream, Transcriber
from jaxtrain.recipes.speech.model import ModelSettings, Recogniser, network_inputs
from jaxtrain.weights.torch_layout import from_torch
from tests.support import named_noise, noise, reference

close = partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5)
SAMPLES = (3000 * noise("speech", 7000)).astype(np.float32)
TWO_CONVS = {
    "channels": [3, 2],
    "frames": [5, 3],
    "bins": [5, 4],
    "frame_strides": [2, 1],
    "bin_strides": [4, 2],
    "bin_padding": [2, 0],
}


@cache
def network(**overrides):
    settings = {"data.vocabulary": list("abc"), "precision": "fp32", "model.rnn.layers": 2, "model.shared_bn": False}
    settings |= {f"model.conv.{key}": value for key, value in TWO_CONVS.items()}
    config = jaxtrain.load_config(
        "speech:smoke", settings | {key.replace("__", "."): x for key, x in overrides.items()}
    )
    shapes = variable_shapes(unresolved_task(config))
    transcriber = Transcriber(config)
    tensors = named_noise(shapes) | {
        "features.deviation": np.full(transcriber.settings.features.bin_count, 5, np.float32)
    }
    return transcriber, from_torch(shapes, tensors, ""), tensors, config


def batched(settings, utterances, size):
    return jax.tree.map(lambda *x: np.stack(x), *(network_inputs(settings.conv, x, size) for x in utterances))


@pytest.mark.parametrize(("name", "blank"), [("blank_last", 5), ("blank_first", 0)])
def test_ctc_and_its_gradient_are_pytorchs(name, blank):
    values = reference("engine/ctc.npz")

    def total(logits):
        each = losses.ctc_losses(
            logits, values["input_lengths"], values[f"{name}/labels"], values["label_lengths"], blank
        )
        return each.sum(), each

    gradient, each = jax.jit(jax.grad(total, has_aux=True))(values["logits"])
    close(each, np.nan_to_num(values[f"{name}/per_example"], posinf=0))
    close(gradient, values[f"{name}/grad_of_sum"])


def test_the_spectrogram_follows_its_formula():
    window = np.hanning(513)[:-1]
    power = abs(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(SAMPLES, 512)[::256] * window)) ** 2
    power *= np.r_[1, [2] * 255, 1] / (16_000 * (window**2).sum())
    settings = settings_from(FeatureSettings, jaxtrain.load_config("speech:published").features)
    close(compute_features(settings, SAMPLES), np.log(power + 1e-10), atol=1e-4)


@pytest.mark.parametrize(("kind", "both_ways"), [("lstm", False), ("gru", True), ("tanh", True)])
def test_the_network_is_pytorchs_on_each_utterance_alone(kind, both_ways):
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    transcriber, variables, tensors, _ = network(model__rnn__kind=kind, model__rnn__bidirectional=both_ways)
    layers = []
    for inputs, (channels, *sizes, padding) in zip((1, 3), zip(*TWO_CONVS.values(), strict=True), strict=True):
        conv = torch.nn.Conv2d(inputs, channels, sizes[:2], sizes[2:], (0, padding))
        layers += [conv, torch.nn.BatchNorm2d(channels), torch.nn.ReLU(), torch.nn.Dropout()]
    recurrent = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "tanh": torch.nn.RNN}[kind](
        18, 16, 2, bidirectional=both_ways
    )
    last = torch.nn.ModuleDict({"fc": torch.nn.Linear(16, 4)})
    theirs = torch.nn.ModuleDict({"conv": torch.nn.Sequential(*layers), "rnn": recurrent, "fc": last}).eval()
    theirs.load_state_dict({name: torch.tensor(x) for name, x in tensors.items() if not name.startswith("features.")})
    for samples, ours in transcriber.log_probabilities(variables, [(x, x) for x in (SAMPLES[:1000], SAMPLES[:2345])]):
        frames = (compute_features(transcriber.settings.features, samples) - tensors["features.average"]) / 5
        x = theirs.conv(torch.tensor(np.pad(frames, ((4, 4), (0, 0))))[None, None])[0].transpose(0, 1).flatten(1)
        close(ours, last.fc(recurrent(x)[0].unflatten(1, (-1, 16)).sum(1)).log_softmax(1).detach(), atol=1e-4)


def test_training_does_not_depend_on_the_bucket():
    _, variables, _, config = network(model__rnn__kind="gru", model__rnn__bidirectional=True)
    settings = losses.LossSettings.from_config(config)
    keys = jax.random.split(jax.random.key(0), 2)

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def gradients(params, batch):
        loss = losses.speech_loss(settings, variables | {"params": params}, batch, Context(0, keys, keys[0]))
        return loss.value, loss

    def at(size, room):
        batch = batched(
            settings.model, [compute_features(settings.model.features, SAMPLES[:n]) for n in (1000, 2345)], size
        )
        labels = np.pad([[0, 1, 0], [2, 2, 1]], ((0, 0), (0, room - 3)))
        return gradients(variables["params"], batch | {"labels": labels, "label_count": np.array([2, 3])})

    jax.tree.map(partial(close, atol=1e-4), at(28, 3), at(64, 8))


@pytest.mark.parametrize(("preset", "outputs", "inputs"), [("published", 100, 8320), ("timit", 44, 1088)])
def test_the_presets_shapes(preset, outputs, inputs):
    config = jaxtrain.load_config(f"speech:{preset}", {"data.vocabulary": list("abc")})
    settings = ModelSettings.from_config(config)
    shapes = variable_shapes(unresolved_task(config))
    batch = batched(settings, [np.zeros((100, settings.features.bin_count))], 100)
    assert jax.eval_shape(Recogniser(settings).apply, shapes, batch)[0].shape == (1, outputs, 4)
    assert shapes["params"]["rnn"]["weight_ih_l0"].shape[1] == inputs


@pytest.mark.parametrize("kind", ["spectrogram", "mfcc"])
@given(cuts=st.lists(st.integers(0, 7000), min_size=1, max_size=8))
def test_streaming_gives_what_the_whole_does(kind, cuts):
    transcriber, variables, *_ = network(features__kind=kind, model__rnn__kind="lstm", model__rnn__bidirectional=False)
    *pieces, last = np.split(SAMPLES[: max(cuts)], sorted(cuts)[:-1])
    stream = Stream(transcriber, variables)
    [(_, whole)] = transcriber.log_probabilities(variables, [(0, SAMPLES[: max(cuts)])])
    close(np.vstack([*map(stream.push, pieces), stream.push(last, last=True)]), whole, atol=1e-4)


@given(st.integers(0, 2**32 - 1), st.integers(0, 5), st.sampled_from([0, 2]))
def test_a_wide_beam_equals_exhaustive_search(seed, frames, blank):
    logs, totals = log_softmax(2 * np.random.default_rng(seed).standard_normal((frames, 3)), 1), defaultdict(float)
    for path in product(range(3), repeat=frames):
        totals[tuple(x for x, _ in groupby(path) if x != blank)] += np.exp(logs[range(frames), list(path)].sum())
    best = max(totals, key=totals.get)
    assert decode.beam_search(logs, blank, 100) == (list(best), pytest.approx(-np.log(totals[best])))


def test_greedy_decoding_merges_repeats_and_a_beam_adds_paths_up():
    assert decode.greedy_search(np.log(np.eye(3)[[0, 0, 2, 0, 1, 1]] + 1e-9), 2)[0] == [0, 0, 1]
    logs = np.log([[0.4, 0.6]] * 2)
    assert (decode.greedy_search(logs, 1)[0], decode.beam_search(logs, 1, 2)[0]) == ([], [0])


@pytest.mark.parametrize(("tempo", "cents"), [(0.8, 0), (1.2, 250), (1, -250)])
def test_tempo_and_pitch_change_independently(tempo, cents):
    changed = augment.change_tempo_and_pitch(
        1000 * np.sin(2 * np.pi * 500 * np.arange(8000) / 8000), 8000, tempo, cents
    )
    assert len(changed) == round(8000 / tempo)
    assert abs(np.fft.rfft(changed)).argmax() * 8000 / len(changed) == pytest.approx(
        500 * 2 ** (cents / 1200), rel=0.01
    )


def test_noise_has_its_ratio_and_is_clipped():
    overrides = {"augment.voice_chance": 0.0, "augment.white_chance": 1.0, "augment.snr_db": [20.0] * 2}
    settings = settings_from(augment.AugmentSettings, jaxtrain.load_config("speech", overrides).augment)
    rng = np.random.default_rng(0)
    assert np.std(augment.augment_waveform(settings, SAMPLES, 8000, [], rng) - SAMPLES) == pytest.approx(
        SAMPLES.std() / 10, rel=0.05
    )
    assert 0 < augment.augment_waveform(settings, np.full(99, 32_000.0), 8000, [], rng).min() <= 32_767


@given(st.integers(0, 2**32 - 1), st.integers(0, 60))
def test_spec_augment_keeps_time_in_order_for_any_length(seed, count):
    config = jaxtrain.load_config("speech:published", {"augment.spectrum.chance": 1.0})
    settings = settings_from(augment.SpecAugmentSettings, config.augment.spectrum)
    frames = np.arange(count, dtype=np.float32)[:, None].repeat(80, 1)
    warped, kept = augment.spec_augment(settings, frames, np.random.default_rng(seed))
    assert (np.diff(warped[:, 0]) > 0).all() and abs(warped - frames).max(initial=0) <= settings.warp
    assert kept.shape == frames.shape and (count < 19 or (~kept).all(0).sum() < 30)
