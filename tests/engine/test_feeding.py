"""Choosing workers, moving batches off the main thread, and what `precision` means for float32 products."""

import os
import shutil
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain import runtime
from jaxtrain.data.loader import Loader
from jaxtrain.engine import feeding
from jaxtrain.engine.hooks import measure
from jaxtrain.nn.classifier import Classifier
from jaxtrain.recipes.speech.losses import ctc_losses
from tests import toy
from tests.support import products, traced_step


@pytest.fixture
def gpu_host(monkeypatch):
    """64 cores and 512 GiB, with two GPUs for this process."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(runtime, "is_command_line", True)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**27, "SC_PAGE_SIZE": 4096}.get)


def test_workers_follow_the_cores_that_a_process_has(gpu_host, monkeypatch):
    assert feeding.automatic_workers() == 16
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2(x3),8")
    monkeypatch.setenv("SLURM_NODEID", "3")
    assert feeding.automatic_workers() == 6
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    assert feeding.automatic_workers() == 0


def test_a_script_and_a_cpu_get_threads(gpu_host, monkeypatch):
    monkeypatch.setattr(runtime, "is_command_line", False)
    assert feeding.automatic_workers() == 0
    monkeypatch.setattr(runtime, "is_command_line", True)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert feeding.automatic_workers() == 0


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")  # noqa: PTH112
def test_a_small_dev_shm_is_named(gpu_host, monkeypatch, caplog):
    loader = Loader(toy.Points, seed=0, batch_size=8)
    assert feeding.with_workers(loader, -1).workers == 16
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert feeding.with_workers(loader, -1).workers == 0
    assert "--shm-size" in caplog.text
    with pytest.raises(jaxtrain.UsageError, match="--shm-size"):
        feeding.with_workers(loader, 2)


def test_batches_are_placed_ahead_and_off_the_main_thread():
    threads = []
    fed = feeding.feed(Loader(toy.Points, 0, 4).batches(), lambda batch: threads.append(threading.current_thread()))
    next(fed)
    fed.close()
    assert len(threads) == 2
    assert threading.main_thread() not in threads


def test_waiting_for_data_is_reported_once(tmp_path, monkeypatch, caplog):
    class Slow(toy.Points):
        def example(self, entry, rng):
            time.sleep(0.02)
            return super().example(entry, rng)

    monkeypatch.setattr(measure, "_TOLERATED_WAIT_S", 0.1)
    config = toy.config(steps=40, eval_every=-1, checkpoint__every=0)
    jaxtrain.train(config, tmp_path, task=replace(toy.make_task(config), source=Slow, phase=lambda step: None))
    assert caplog.text.count("The devices wait for data") == 1


@pytest.mark.parametrize(("platforms", "expected"), [("cpu", False), ("cuda", True), ("tpu,cpu", True)])
def test_the_allocator_is_tuned_only_for_a_cpu(monkeypatch, platforms, expected):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    assert runtime._may_use_accelerator() == expected


@pytest.mark.parametrize(("precision", "word"), [("fp32", "HIGHEST"), ("tf32", "HIGH]")])
def test_precision_reaches_the_step_and_the_evaluation(precision, word, tmp_path):
    seen = []

    def evaluate(variables):
        seen.extend(products(jax.jit(toy.forward).lower(variables, toy.WEIGHTS[None]).as_text()))
        return toy.evaluate(variables)

    config = toy.config(steps=1, precision=precision)
    task = replace(toy.make_task(config), evaluator=lambda: evaluate)
    jaxtrain.train(config, tmp_path, task=task)
    jaxtrain.evaluate(tmp_path, task=task)
    seen += products(traced_step(config).lower(lowering_platforms=("cuda",)).as_text())
    assert len(seen) > 4
    assert all(word in line for line in seen)
    assert jax.config.jax_default_matmul_precision is None


def test_tf32_spares_the_ctc_loss_and_the_classifiers_head():
    with jax.default_matmul_precision("tensorfloat32"):
        counts = np.int32([5])
        ctc = jax.jit(ctc_losses, static_argnums=4).lower(np.ones((1, 5, 3)), counts, np.int32([[1, 2]]), counts - 3, 0)
        network, images = Classifier("resnet8", 3), np.ones((1, 8, 8, 3), np.float32)
        classifier = jax.jit(network.apply).lower(jax.eval_shape(network.init, jax.random.key(0), images), images)
    assert {"HIGHEST" in line for line in products(ctc.as_text())} == {True}
    assert ["HIGHEST" in line for line in products(classifier.as_text())].count(True) == 1
