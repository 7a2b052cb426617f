import jax
import numpy as np
import pytest

from jaxtrain.config.loading import load_config
from jaxtrain.engine.initialize import variable_shapes
from jaxtrain.engine.optim.optimizer import lr_scale_and_decay
from jaxtrain.engine.step.state import trained_parameters
from jaxtrain.recipes.vos.aot.blocks import position_embedding
from jaxtrain.recipes.vos.aot.memory import Memory
from jaxtrain.recipes.vos.aot.model import UNUSED_TENSOR, Segmenter
from jaxtrain.recipes.vos.task import make_task
from jaxtrain.trees import named_leaves
from jaxtrain.weights.torch_layout import to_torch
from tests.recipes.vos.original import original_config, original_variables
from tests.support import reference

MODELS = [f"{family}{size}" for family in ("aot", "deaot") for size in "tsbl"]
MODELS += ["r50_aotl", "r101_aotl", "rs101_aotl", "swinb_aotl", "r50_deaotl", "swinb_deaotl"]


@pytest.mark.parametrize("name", MODELS)
def test_names_shapes_and_counts_are_the_originals(name):
    config = original_config(name)
    task = make_task(config)
    shapes = variable_shapes(task)
    tensors = to_torch(jax.tree.map(lambda leaf: np.empty(leaf.shape, bool), shapes))
    assert {key: list(tensor.shape) for key, tensor in tensors.items()} == reference(f"vos/shapes/{name}.json")

    trained = trained_parameters(task.objectives["segment"], shapes)
    groups = [(leaf.size, *lr_scale_and_decay(config.optimizer, key, leaf)) for key, leaf in trained.items()]
    unused = tensors[UNUSED_TENSOR].size if UNUSED_TENSOR in tensors else 0  # The original calls it a parameter.
    assert reference("vos/parameter_counts.json")[name] == {
        "parameters": unused + sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])),
        "trainable": unused + sum(size for size, _, _ in groups),
        "decayed": unused + sum(size for size, _, decay in groups if decay),
        "encoder_lr": sum(size for size, scale, _ in groups if scale == 0.1),
    }


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.optimised) for name in ("aott", "deaott")),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("aots", "r50_aotl", "deaotl", "r50_deaotl", "swinb_deaotl")
        ),
    ],
)
def test_logits_are_the_originals(name):
    expected, variables = reference(f"vos/infer_{name}.npz"), original_variables(name)
    model, gap = Segmenter.from_config(original_config(name)), expected["long_gap"]
    frames, labels = expected["frames"], expected["labels"]

    def compiled(method):
        function = jax.jit(lambda variables, *inputs: model.apply(variables, *inputs, method=method))
        return lambda *inputs: function(variables, *inputs)

    encode, embed, refer, propagate, entries, decode = map(
        compiled, ("encode", "embed", "refer", "propagate", "entries", "decode")
    )
    features, identities = encode(frames[:1]), embed(labels[:1])
    for key, actual in zip(("enc_4x", "enc_8x", "enc_16x", "enc_proj", "id_emb"), (*features, identities), strict=True):
        np.testing.assert_allclose(actual[0, ..., ::16], expected[f"f0_{key}"], atol=5e-4, rtol=0, err_msg=key)

    x, first = refer(features.top, identities)
    logits, memories = [decode(x, features)], [Memory.of(entry, 1 + 4 // gap) for entry in first]
    for time in range(1, 5):
        features = encode(frames[time : time + 1])
        x, kept = propagate(features.top, memories)
        logits.append(decode(x, features))
        for index, entry in enumerate(entries(kept, embed(labels[time : time + 1]))):
            memory = memories[index].with_short_term(entry)
            memories[index] = memory.with_long_term(entry) if time % gap == 0 else memory
    actual = np.moveaxis(np.concatenate(logits), 1, -1)[..., :4]
    np.testing.assert_allclose(actual, expected["logits"], atol=5e-4, rtol=0)


def test_position_embedding_is_the_originals():
    expected = reference("vos/infer_aott.npz")["pos_emb"]
    np.testing.assert_allclose(position_embedding(10, 18, 256)[..., ::15], expected, atol=1e-5)


def test_initial_weights_follow_the_original():
    task = make_task(load_config("vos", {"model.family": "aot"}))
    params = jax.device_get(named_leaves(jax.jit(task.init)(jax.random.key(0))["params"]))
    bank = params["patch_wise_id_bank.kernel"].reshape(-1, 64) * 17**2
    np.testing.assert_allclose(bank.T @ bank, np.eye(64), atol=1e-4)
    for name, bound in {
        "LSTT.layers.0.linear1.kernel": (6 / (64 + 256)) ** 0.5,
        "LSTT.layers.0.linear1.bias": 64**-0.5,
        "LSTT.layers.0.activation.conv.kernel": (6 / (25 + 256 * 25)) ** 0.5,
        "LSTT.layers.0.short_term_attn.relative_emb_v": (6 / (8 * 225 + 8 * 225)) ** 0.5,
        "decoder.conv_8x.conv.kernel": (6 / (64 * 9 + 32 * 9)) ** 0.5,
    }.items():
        assert 0.95 * bound < np.abs(params[name]).max() <= bound, name
