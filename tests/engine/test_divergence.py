"""Steps that are not finite, files that cannot be read, and memory that runs out."""

import json

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.errors import Diverged
from jaxtrain.storage.checkpoint_manager import saved_steps
from tests import toy
from tests.support import assert_same_bits, learned, read_rows

pytestmark = pytest.mark.slow

EXAMPLE, LOSS = toy.Points.example, toy.loss


def spoil(monkeypatch, numbers):
    """Puts NaN into the examples with these numbers, which are the second part of their generator's seed."""

    def example(self, entry, rng):
        arrays = EXAMPLE(self, entry, rng)
        if rng.bit_generator.seed_seq.entropy[1] in numbers:
            arrays["x"] = arrays["x"] * np.float32("nan")
        return arrays

    monkeypatch.setattr(toy.Points, "example", example)


def test_one_bad_example_skips_one_step_on_all_devices(tmp_path, monkeypatch):
    spoil(monkeypatch, [8 * 6])
    state = jaxtrain.train(toy.config(), tmp_path)
    assert [row["train/skipped"] for row in read_rows(tmp_path)] == [0, 1, 1, 1, 1]
    copies = [shard.data for shard in state.variables["params"]["hidden"]["kernel"].addressable_shards]
    assert np.isfinite(copies).all() and (copies[0] == np.array(copies)).all()


@pytest.mark.parametrize(("first", "target"), [(12, 10), (11, 5), (2, 0)])
def test_a_run_of_bad_batches_is_rolled_back_and_passed_over(tmp_path, monkeypatch, caplog, first, target):
    spoil(monkeypatch, range(8 * (first - 1), 8 * (first + 2)))
    settings = {"divergence__patience": 3, "eval_every": -1}
    state = jaxtrain.train(toy.config(**settings), tmp_path / "a")
    assert f"Steps {first} to {first + 2} were not finite. Rolling back to step {target}," in caplog.text
    rows = read_rows(tmp_path / "a")
    assert [row["step"] for row in rows] == [4, 8, 12, 16, 20]
    assert (rows[-1]["train/skipped"], rows[-1]["train/rollbacks"]) == (0, 1)

    jaxtrain.train(toy.config(**settings, stop_at=16), tmp_path / "b")
    assert_same_bits(jaxtrain.train(toy.config(**settings), tmp_path / "b"), state)
    assert learned(read_rows(tmp_path / "b")) == learned(rows)


def test_bad_data_for_ever_ends_with_the_examples_that_are_bad(tmp_path, monkeypatch, capsys):
    spoil(monkeypatch, range(8 * 7 + 3, 10_000, 8))
    assert main([f"--config={toy.__file__}", f"--workdir={tmp_path}", "--config.divergence.patience=2"]) == 1
    diagnosis, message = json.loads((tmp_path / "diagnosis.json").read_text()), capsys.readouterr().err
    assert "after 3 rollbacks" in message
    assert (tmp_path / "gradient_flow.png").exists()
    assert f"At step 6, on the examples {diagnosis['examples'][0]}," in message
    assert (len(diagnosis["examples"]), diagnosis["non_finite"]["inputs"]) == (1, ["x"])
    assert saved_steps(tmp_path / "checkpoints") == [5]


@pytest.mark.parametrize("steps", [3, 100])
def test_a_loss_that_is_never_finite_ends_with_the_first_module_that_is_not(tmp_path, monkeypatch, steps):
    class Apply(nn.Module):
        function: object

        def __call__(self, x):
            return self.function(x)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for name, function in {"negate": jnp.negative, "root": jnp.sqrt, "square": jnp.square}.items():
                x = Apply(function, name=name)(x)
            return x

    monkeypatch.setattr(toy, "loss", lambda *arguments: jaxtrain.Loss(Net().apply({}, LOSS(*arguments).value)))
    with pytest.raises(Diverged, match=r"(?s)At step 1, on the examples entry \d.*module outputs: root, square"):
        jaxtrain.train(toy.config(steps=steps, checkpoint__every=0, divergence__rollbacks=1), tmp_path)


def make_unreadable(monkeypatch, entries):
    def example(self, entry, rng):
        if entry in entries:
            raise jaxtrain.UsageError(f"Cannot read {entry}.jpg.")
        return EXAMPLE(self, entry, rng)

    monkeypatch.setattr(toy.Points, "example", example)


def test_an_unreadable_file_is_named_counted_and_replaced_alike_in_every_run(tmp_path, monkeypatch, caplog):
    make_unreadable(monkeypatch, [3])
    state = jaxtrain.train(toy.config(data__max_unreadable=0.2), tmp_path / "a")
    assert caplog.text.count("Cannot read 3.jpg") == 1
    assert read_rows(tmp_path / "a")[-1]["data/unreadable"] == 16  # Once in each epoch.

    with pytest.raises(jaxtrain.UsageError, match=r"more than data.max_unreadable=0.05 .* 3.jpg"):
        jaxtrain.train(toy.config(data__threads=1), tmp_path / "b")
    assert saved_steps(tmp_path / "b/checkpoints")[-1] == 16
    assert_same_bits(jaxtrain.train(toy.config(data__max_unreadable=0.2), tmp_path / "b"), state)


def test_a_loader_that_fails_costs_no_step(tmp_path, monkeypatch):
    def example(self, entry, rng):
        return 1 / 0 if rng.bit_generator.seed_seq.entropy[1] == 8 * 7 else EXAMPLE(self, entry, rng)

    monkeypatch.setattr(toy.Points, "example", example)
    with pytest.raises(ZeroDivisionError):
        jaxtrain.train(toy.config(), tmp_path)
    assert saved_steps(tmp_path / "checkpoints") == [5, 7]


def test_running_out_of_memory_names_the_settings(tmp_path, monkeypatch):
    def greedy(variables, batch, context):
        value = LOSS(variables, batch, context).value
        row = batch["y"][0] + jnp.arange(2.0**22)
        return jaxtrain.Loss(value + jnp.sort(row * row[:, None])[:, 0].sum())  # 70 TB.

    monkeypatch.setattr(toy, "loss", greedy)
    with pytest.raises(jaxtrain.UsageError, match=r"Out of memory .* accumulate=1.* batch_size=8"):
        jaxtrain.train(toy.config(), tmp_path)
