"""Caches hold a number of bytes, and input that breaks a library is named."""

import http.server
import subprocess
import sys
import threading
from os import environ

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.cli import main
from jaxtrain.data.cache import ByteCache
from jaxtrain.data.text import read_json, read_json_lines
from jaxtrain.errors import UsageError

DEEP = "[" * 100_000 + "]" * 100_000


@given(sizes=st.lists(st.integers(1, 60), max_size=40))
def test_a_cache_stays_within_its_bytes_and_keeps_the_latest(sizes):
    cache = ByteCache(lambda size: (np.zeros(size, np.uint8), "name"), max_bytes=100)
    for size in sizes:
        assert cache(size) is cache(size)
        assert size <= cache.bytes_held <= 100


@pytest.mark.parametrize("read", [read_json, lambda path: list(read_json_lines(path))])
def test_deeply_nested_json_is_named(tmp_path, read):
    (tmp_path / "deep.json").write_text(DEEP)
    with pytest.raises(UsageError, match=r"deep\.json.*nested too deeply"):
        read(tmp_path / "deep.json")


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("config.json", "--workdir={}"),
        ("train/meta.json", "--config=vos:smoke --config.data.root={0} --workdir={0}/run"),
    ],
)
def test_a_deeply_nested_config_or_index_exits_2(tmp_path, capsys, file, flags):
    (tmp_path / "train").mkdir()
    (tmp_path / file).write_text(DEEP)
    assert main(flags.format(tmp_path).split()) == 2
    assert file in capsys.readouterr().err


class BreakingHub(http.server.BaseHTTPRequestHandler):
    """Promises a megabyte, and hangs up."""

    def do_HEAD(self):
        self.send_response(200)
        for header in {"Content-Length": "1000000", "ETag": '"abc"', "X-Repo-Commit": "0" * 40}.items():
            self.send_header(*header)
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_a_download_that_breaks_off_is_explained(tmp_path):
    script = (
        "import time; time.sleep = lambda seconds: None\n"
        "from jaxtrain import UsageError\n"
        "from jaxtrain.weights.files import read_pretrained\n"
        "try: read_pretrained('some/model')\n"
        "except UsageError as error: print(error)"
    )
    with http.server.HTTPServer(("127.0.0.1", 0), BreakingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        hub |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        shown = subprocess.check_output([sys.executable, "-c", script], env=environ | hub, text=True)
        server.shutdown()
    assert "Cannot get model.pretrained='some/model'" in shown
    assert "run the command again" in shown
