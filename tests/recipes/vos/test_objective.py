"""Training against the original: losses, gradients and optimiser updates."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxtrain.engine.optim.optimizer import lr_scale_and_decay
from jaxtrain.engine.step.state import Plan, init_state, trained_parameters
from jaxtrain.engine.step.train_step import train_step
from jaxtrain.engine.task import Context, Loss
from jaxtrain.recipes.vos.aot.model import UNUSED_TENSOR, Segmenter
from jaxtrain.recipes.vos.aot.objective import ClipPass, TrainingSettings, shuffled_identities, total_loss
from jaxtrain.recipes.vos.task import make_task
from jaxtrain.trees import named_leaves, with_leaves
from jaxtrain.weights.torch_layout import to_torch, torch_name
from tests.recipes.vos.original import original_config, original_variables
from tests.support import noise, reference

UNSHUFFLED = np.tile(np.arange(11), (2, 1))
# One worker takes all cases of a model, which share their compilations.
each_model = pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.slow, pytest.mark.xdist_group(name), *[pytest.mark.optimised] * (name == "deaott")]
        )
        for name in ("aott", "deaott", "deaotl")
    ],
)


@cache
def gradient_function(name, use_prev_prob):
    config, case = original_config(name, {"train.use_prev_prob": use_prev_prob}), reference(f"vos/train_{name}.npz")
    model, settings, task = Segmenter.from_config(config), TrainingSettings.from_config(config), make_task(config)
    batch = {"frames": case["frames"], "labels": case["masks"], "object_count": case["obj_nums"]}

    @partial(jax.jit, static_argnums=0)
    def compiled(phase, variables, batch, step, channels):
        def loss(params):
            context = Context(step, jax.random.split(jax.random.key(0), 2), jax.random.key(0), phase=phase)
            merged = variables | {"params": with_leaves(variables["params"], params)}
            frames, _ = ClipPass(model, settings, merged, batch, context, channels).run()
            return total_loss(settings, frames, step), frames

        return jax.value_and_grad(loss, has_aux=True)(trained_parameters(task.objectives["segment"], variables))

    return lambda variables, step, channels: compiled(
        task.phase(step), jax.device_get(variables), batch, int(step), channels.astype(np.int32)
    )


def in_reference_order(params, names):
    tensors = to_torch({"params": params}) | {UNUSED_TENSOR: np.zeros(1)}
    assert set(tensors) - set(names) <= {UNUSED_TENSOR}
    return [tensors[name].astype(np.float64) for name in names]


def off_the_kink(variables):
    """In DeAOT-L's shuffled case, one ReLU's input is zero to within rounding, which then decides its derivative.

    The reference has it off. This switches it off everywhere, with a shift of a few times that rounding error.
    """
    key = "decoder.conv_16x.gn.bias"
    bias = named_leaves(variables["params"])[key]
    return variables | {
        "params": with_leaves(variables["params"], {key: bias - np.float32(2e-5) * (np.arange(256) == 59)})
    }


@each_model
@pytest.mark.parametrize("case", ["teacher", "shuffled", "prev_pred", "prev_prob"])
def test_losses_and_gradients(name, case):
    stored = reference(f"vos/train_{name}.npz")
    expected = {key.removeprefix(f"{case}_"): value for key, value in stored.items() if key.startswith(case)}
    channels = stored["shuffle"] if case == "shuffled" else UNSHUFFLED
    variables = original_variables(name)
    if (name, case) == ("deaotl", "shuffled"):
        variables = off_the_kink(variables)
    (loss, frames), gradients = gradient_function(name, case == "prev_prob")(variables, expected["step"], channels)

    tolerance, norm_tolerance = (2e-3, 0.02) if case == "prev_pred" else (1e-4, 0.01)
    np.testing.assert_allclose(loss, expected["loss"], atol=tolerance, rtol=0)
    np.testing.assert_allclose(frames.losses.T, expected["frame_losses"], atol=tolerance, rtol=0)
    if "pred" in expected:
        assert np.mean(frames.predicted.swapaxes(0, 1) == expected["pred"]) >= 0.999

    gradients = in_reference_order(gradients, stored["names"])
    for index, (key, gradient) in enumerate(zip(stored["names"], gradients, strict=True)):
        norm, probe = expected["grad_norm"][index], np.sum(gradient * noise(f"probe{key}", gradient.shape))
        assert abs(np.linalg.norm(gradient) - norm) <= norm_tolerance * norm + 1e-6, key
        assert abs(probe - expected["grad_probe"][index]) <= 0.05 * norm + 1e-5, key
        assert expected["has_grad"][index] or not gradient.any(), key


@each_model
def test_four_updates_across_the_switch_to_predicted_labels(name):
    stored, config, start = reference(f"vos/train_{name}.npz"), original_config(name), original_variables(name)
    task = make_task(config)

    def with_given_gradient(variables, batch, context):
        """Lets the real step run on gradients that are compiled already."""
        params = named_leaves(variables["params"])
        return Loss(sum(jnp.vdot(params[key], gradient[0]) for key, gradient in batch.items()))

    plan = Plan({"segment": replace(task.objectives["segment"], loss=with_given_gradient)})
    state = jax.jit(partial(init_state, plan))(start)
    state = jax.tree.map(
        lambda node: node._replace(count=jnp.int32(49998)) if isinstance(node, optax.ScaleByScheduleState) else node,
        state,
        is_leaf=lambda node: isinstance(node, optax.ScaleByScheduleState),
    )
    step_function, losses, norms = jax.jit(partial(train_step, plan), static_argnames="phase"), [], []
    for step in range(49998, 50002):
        (loss, _), gradients = gradient_function(name, False)(state.variables, step, UNSHUFFLED)
        batch = {key: np.asarray(gradient)[None] for key, gradient in gradients.items()}
        state, metrics = step_function(state, batch, phase=task.phase(step))
        losses.append(loss)
        norms.append(metrics["grad_norm"].compute())
    np.testing.assert_allclose(losses, stored["adamw_losses"], atol=1e-2, rtol=0)
    np.testing.assert_allclose(norms, stored["adamw_grad_norms"], rtol=0.01)

    before, after = (
        trained_parameters(task.objectives["segment"], x) for x in (start, jax.device_get(state.variables))
    )
    changes = in_reference_order({key: after[key] - before[key] for key in before}, stored["names"])
    for key, change, expected in zip(stored["names"], changes, stored["adamw_change_norm"], strict=True):
        if not key.endswith("self_attn.linear_K.bias"):  # Its gradient is rounding noise.
            assert np.linalg.norm(change) == pytest.approx(expected, rel=0.02), key

    decays = {torch_name(f"params.{key}"): lr_scale_and_decay(config.optimizer, key, x)[1] for key, x in before.items()}
    expected_decays = dict(zip(stored["names"], stored["weight_decay"], strict=True))
    assert decays == pytest.approx({key: expected_decays[key] for key in decays})


def test_identity_shuffle_permutes_the_objects_and_keeps_the_background():
    channels = np.asarray(shuffled_identities(jax.random.split(jax.random.key(0), 200), 10))
    assert (np.sort(channels, axis=1) == np.arange(11)).all()
    assert (channels[:, 0] == 0).all()
    assert set(channels[:, 1]) == set(range(1, 11))
