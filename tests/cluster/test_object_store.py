"""Runs and mirrors on a real S3 server, through s3fs."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import fsspec
import pytest
from etils import epath

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.errors import Failure
from jaxtrain.paths import as_path, files_below, read_atomically, write_atomically
from jaxtrain.storage import lease
from jaxtrain.storage.checkpoint_manager import saved_steps
from tests import faults, toy
from tests.cluster import job
from tests.cluster.object_store import BUCKET, ObjectStore, Relay
from tests.support import assert_same_bits, learned, read_rows

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    s3fs = pytest.importorskip("s3fs")
    store = ObjectStore(tmp_path_factory.mktemp("store"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment.items():
            patch.setenv(name, value)
        patch.setattr(lease, "RENEW_S", faults.RENEW_S)
        fsspec.register_implementation("s3", s3fs.S3FileSystem, clobber=True)  # Other tests register a stand-in.
        epath.backend.fsspec_backend._get_filesystem.cache_clear()
        store.start()
        yield store
        store.kill()


@pytest.fixture
def bucket(store, tmp_path):
    return as_path(f"s3://{BUCKET}/{tmp_path.name}")


@pytest.fixture
def relay(store):
    with closing(Relay(store.port)) as relay:
        yield relay


def test_vos_resumes_in_a_bucket_with_folder_markers(alone, store, bucket, tmp_path):
    def mark(*folders):
        for folder in folders:
            store.client.call_s3("put_object", Bucket=BUCKET, Key=f"{tmp_path.name}/{folder}", Body=b"")

    mark("", "checkpoints/")
    assert main([*job.FLAGS, f"--workdir={bucket}", "--config.stop_at=6", "--config.eval_every=-1"]) == 0
    mark("checkpoints/6/", "checkpoints/6/state/", "checkpoints/8/", f"{lease.LEASES}/")
    assert main([*job.FLAGS, f"--workdir={bucket}"]) == 0
    job.assert_matches(bucket, alone)
    assert main(["--mode=eval", f"--workdir={bucket}"]) == 0


def test_a_mirror_catches_up_after_its_server_was_killed(whole, store, bucket, tmp_path, caplog):
    class Outage(jaxtrain.Hook):
        def after_step(self, run):
            if run.step == 6:
                store.kill()
            if run.step == 16:
                store.start()

    config = toy.config(checkpoint__mirror=str(bucket))
    jaxtrain.train(config, tmp_path / "run", hooks=[Outage()])
    assert "Could not copy step 10 to the mirror" in caplog.text
    shutil.rmtree(tmp_path / "run")
    assert_same_bits(jaxtrain.train(config, tmp_path / "run"), whole[1])
    assert learned(read_rows(bucket)) == learned(read_rows(whole[0]))


def test_what_a_dead_server_did_not_get_is_kept(whole, store, bucket, tmp_path, caplog, capsys, monkeypatch):
    class Outage(jaxtrain.Hook):
        def after_step(self, run):
            if run.step == 17:
                store.kill()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(Failure, match="Could not copy step 20"):
        jaxtrain.train(toy.config(), str(bucket), hooks=[Outage()])
    for flags in ([f"--config={toy.__file__}"], []):  # An outage must not pass for an empty folder.
        assert main([*flags, f"--workdir={bucket}"]) == 1
        assert f"Cannot use {bucket}" in capsys.readouterr().err
    store.start()
    assert main(re.search("Upload them with: (.*)", caplog.text)[1].split()) == 0
    assert saved_steps(bucket / "checkpoints") == [15, 20]
    assert_same_bits(jaxtrain.train(toy.config(), str(bucket)), whole[1])


def test_a_trainer_that_was_cut_off_and_replaced_writes_nothing_more(bucket, relay, tmp_path):
    flags = [f"--config={toy.__file__}", f"--workdir={bucket}", "--config.steps=100000"]
    first = faults.fork_trainer(flags, tmp_path, AWS_ENDPOINT_URL=relay.address)
    faults.wait_for(lambda: faults.last_saved(bucket), first)
    assert main(flags) == 2

    relay.is_down = True
    assert main([*flags, f"--config.stop_at={faults.last_saved(bucket) + 12}"]) == 0
    left = {name: (bucket / name).read_bytes() for name in files_below(bucket)}
    assert first.is_alive()
    relay.is_down = False
    first.join(60)
    assert first.exitcode == 1
    assert {name: (bucket / name).read_bytes() for name in files_below(bucket)} == left


def test_an_upload_that_is_cut_off_after_its_headers_leaves_the_old_file(bucket, relay):
    """SeaweedFS stores such an upload as an empty object."""
    file = bucket / "metrics.jsonl"
    write_atomically(file, b"old rows")
    relay.cut_before = b"new rows"
    program = f"from jaxtrain.paths import *; write_atomically(as_path('{file}'), b'new rows')"
    environment = os.environ | {"AWS_ENDPOINT_URL": relay.address}
    writer = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "Connection was closed" in writer.stderr
    assert file.read_bytes() == b"old rows"


def test_a_file_can_be_read_while_another_host_replaces_it(bucket):
    file, versions = bucket / "summary.json", [f"version {number}".encode() for number in range(40)]
    write_atomically(file, versions[0])
    seen = set()
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [write_atomically(file, version) for version in versions])
        while not writing.done():
            seen.add(read_atomically(file))
        writing.result()
    assert len(seen) > 1
    assert seen <= set(versions)


def test_no_fault_changes_what_is_learned_or_logged(bucket, relay, tmp_path):
    kinds = (*faults.LOCAL_KINDS, "outage")
    faults.assert_faults_change_nothing(bucket, kinds, tmp_path, relay.outage, AWS_ENDPOINT_URL=relay.address)
