"""Runs in a bucket and mirrors. The bucket is a stand-in that lives in memory."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import time

import fsspec
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.engine.hooks.save import Save
from jaxtrain.errors import Failure, LeaseLost
from jaxtrain.storage import checkpoint_manager, lease, locks
from jaxtrain.storage.checkpoint_manager import saved_steps
from tests import toy
from tests.support import assert_same_bits, learned, read_rows


class Bucket(MemoryFileSystem):
    protocol, store, pseudo_dirs = "s3", {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("s3://"))


fsspec.register_implementation("s3", Bucket, clobber=True)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.2)
    return epath.Path(f"s3://stand-in/{tmp_path.name}")


def test_a_run_in_a_bucket_resumes_evaluates_and_rotates(whole, bucket, tmp_path):
    assert (
        main([f"--config={toy.__file__}", f"--workdir={bucket}", "--config.stop_at=8", "--config.eval_every=-1"]) == 0
    )
    (bucket / "checkpoints/10/state/_METADATA").write_text("an upload that was cut off")
    assert_same_bits(jaxtrain.train(toy.config(), str(bucket)), whole[1])
    assert saved_steps(bucket / "checkpoints") == [15, 20]
    assert learned(read_rows(bucket)) == learned(read_rows(whole[0]))
    assert (bucket / "pictures/train/blank_000020.jpg").exists()
    assert len(list((bucket / "tensorboard").iterdir())) == 2
    assert main(["--mode=export", f"--workdir={bucket}", f"--output={tmp_path}/model.safetensors"]) == 0
    (bucket / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes())
    assert main(["--mode=eval", f"--workdir={bucket}", f"--weights={bucket}/model.safetensors"]) == 0


def test_a_damaged_checkpoint_in_a_bucket_is_moved_aside(whole, bucket):
    jaxtrain.train(toy.config(stop_at=8, eval_every=-1), str(bucket))
    (bucket / "checkpoints/8/progress/metadata").write_text("{}")
    assert_same_bits(jaxtrain.train(toy.config(), str(bucket)), whole[1])
    assert (bucket / "checkpoints/8.damaged/progress/metadata").read_text() == "{}"


@pytest.mark.parametrize("lost", ["", "checkpoints/8/state"])
def test_a_mirror_replaces_what_the_machine_lost(whole, tmp_path, caplog, lost):
    caplog.set_level("INFO", "jaxtrain")
    run, mirror = tmp_path / "run", str(tmp_path / "drive")
    jaxtrain.train(toy.config(stop_at=8, eval_every=-1, checkpoint__mirror=mirror), run)
    shutil.rmtree(run / lost)
    assert_same_bits(jaxtrain.train(toy.config(checkpoint__mirror=mirror), run), whole[1])
    assert f"Resuming from {mirror}/checkpoints/8" in caplog.text
    assert learned(read_rows(run)) == learned(read_rows(tmp_path / "drive")) == learned(read_rows(whole[0]))
    assert saved_steps(tmp_path / "drive/checkpoints") == [15, 20]


def test_another_runs_folder_is_no_mirror(whole, tmp_path):
    with pytest.raises(jaxtrain.UsageError, match="belongs to the run in"):
        jaxtrain.train(toy.config(seed=1, checkpoint__mirror=str(whole[0])), tmp_path)


def test_a_failed_upload_is_an_error_and_is_made_up_for(bucket, tmp_path, monkeypatch):
    class Outage(jaxtrain.Hook):
        def after_step(self, run):
            monkeypatch.setattr(Bucket, "_open", lambda *_, **__: 1 / 0)

    config = toy.config(stop_at=3, checkpoint__mirror=str(bucket))
    with pytest.raises(Failure, match="Could not copy step 3 to the mirror"):
        jaxtrain.train(config, tmp_path, hooks=[Outage()])
    monkeypatch.delattr(Bucket, "_open")
    jaxtrain.train(config, tmp_path)
    assert saved_steps(bucket / "checkpoints") == [3]


def test_steps_that_the_bucket_lacks_outlive_any_error(bucket, tmp_path, monkeypatch):
    class Crash(jaxtrain.Hook):
        def after_step(self, run):
            if run.step == 7:
                raise RuntimeError("crash")

    def unreachable(*arguments):
        raise OSError("unreachable")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(checkpoint_manager, "copy_checkpoint", unreachable)
    monkeypatch.setattr(Save, "close", lambda self: self._executor.shutdown())  # As if the step itself had failed.
    with pytest.raises(RuntimeError, match="crash"):
        jaxtrain.train(toy.config(), str(bucket), hooks=[Crash()])
    [kept] = tmp_path.glob("jaxtrain-*")
    assert saved_steps(kept / "checkpoints") == [5, 7]


def test_a_live_lease_is_respected_and_a_dead_one_is_not(bucket):
    with lease.Lease(bucket), pytest.raises(jaxtrain.UsageError, match="Another trainer"):
        jaxtrain.train(toy.config(), str(bucket))
    (bucket / lease.LEASES / "7-dead").write_text("a trainer that was killed")
    assert jaxtrain.train(toy.config(stop_at=1), str(bucket)).step == 1
    assert [(path.name[:2], path.read_text()) for path in (bucket / lease.LEASES).iterdir()] == [("8-", "released\n")]


def test_a_trainer_that_has_lost_its_lease_stops_and_uploads_nothing(bucket):
    steps = []

    class Rival(jaxtrain.Hook):
        def after_step(self, run):
            steps.append(run.step)
            (bucket / lease.LEASES / "2-rival").write_text("another trainer")
            time.sleep(3 * lease.RENEW_S)

    with pytest.raises(LeaseLost, match="Another trainer"):
        jaxtrain.train(toy.config(), str(bucket), hooks=[Rival()])
    assert steps == [1]
    assert {path.name for path in bucket.iterdir()} == {lease.LEASES, "config.json"}


def test_of_two_contenders_that_write_at_the_same_time_at_most_one_wins(bucket, monkeypatch):
    first, second = lease.Lease(bucket), lease.Lease(bucket)
    write = second._write_claim
    monkeypatch.setattr(second, "_write_claim", lambda: (first.__enter__(), write()))
    with pytest.raises(jaxtrain.UsageError, match="Another trainer"):
        second.__enter__()
    first.require_held()
    first.__exit__()


def test_etils_stays_off_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    environment = {name: value for name, value in os.environ.items() if name != "EPATH_USE_TF"}

    def backend(imports):
        code = f"import etils.epath, {imports}; print(type(etils.epath.Path('s3://a/b')._backend).__name__)"
        return subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=tmp_path, text=True).strip()

    assert (backend("os"), backend("jaxtrain.paths")) == ("_TfBackend", "_FileSystemSpecBackend")


def test_a_file_system_without_flock_is_leased(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(lease, "RENEW_S", 0.2)
    monkeypatch.setattr(locks.fcntl, "flock", unsupported)
    with locks.lock_folder(tmp_path), pytest.raises(jaxtrain.UsageError, match="Another trainer"):
        jaxtrain.train(toy.config(), tmp_path)
