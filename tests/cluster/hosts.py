"""Hosts as network namespaces, each with its own name and home, on a switch that reaches nothing else."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
import uuid
from contextlib import suppress

import pytest

from tests.support import ROOT

TOOLS = ROOT / ".venv/tools/bin"


def require_program(name):
    if not (path := shutil.which(name)):
        pytest.skip(f"needs {name}, which `make test-cluster` installs")
    return path


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def eventually(condition, explain=lambda: "", seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


def documented(start):
    """The block of commands in the page on distributed training that has a line with this start."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.DOTALL)
    [block] = [block for block in blocks if re.search(f"^{re.escape(start)}", block, re.MULTILINE)]
    return block.replace("\\\n", " ")


class Network:
    """Host `index` is `node{index}` at 10.0.0.{index + 1}. `home` is the same path on each, with its own content."""

    def __init__(self, folder, count):
        require_program("ip")
        if os.geteuid():
            pytest.skip("needs root, for network namespaces")
        self.folder, self.home, self._processes = folder, folder / "home", []
        self._switch, *self._hosts = (f"jaxtrain-{uuid.uuid4().hex[:8]}" for _ in range(count + 1))
        self.home.mkdir()
        names = "".join(f"10.0.0.{index + 1} node{index}\n" for index in range(count))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        ip("netns", "add", self._switch)
        ip("-n", self._switch, "link", "add", "switch", "up", "type", "bridge")
        for index, host in enumerate(self._hosts):
            self.home_of(index).mkdir()
            ip("netns", "add", host)
            ip("-n", host, "link", "add", "eth0", "type", "veth", "peer", f"port{index}", "netns", self._switch)
            ip("-n", host, "address", "add", f"10.0.0.{index + 1}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", host, "link", "set", device, "up")
            self.plug(index)

    def home_of(self, index):
        return self.folder / f"home{index}"

    def plug(self, index):
        ip("-n", self._switch, "link", "set", f"port{index}", "up", "master", "switch")

    def cut(self, index):
        """Drops the host's packets in silence, as a dead switch would."""
        ip("-n", self._switch, "link", "set", f"port{index}", "nomaster")

    def _entering(self, index):
        setup = (
            f"hostname node{index} && mount --bind {shlex.quote(str(self.folder / 'hosts'))} /etc/hosts && "
            f"mount --bind {shlex.quote(str(self.home_of(index)))} {shlex.quote(str(self.home))} && " + 'exec "$@"'
        )
        return ["ip", "netns", "exec", self._hosts[index], "unshare", "--uts", "sh", "-c", setup, "sh"]

    def remote_shell(self):
        """A program that stands in for ssh, to the second host."""
        script = self.folder / "remote-shell"
        script.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(self._entering(1))} sh -c "$*"\n')
        script.chmod(0o755)
        return str(script)

    def start(self, index, command, log, **environment):
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with log.open("a") as output:
            process = subprocess.Popen(
                [*self._entering(index), *command],
                cwd=ROOT,
                env=inherited | {"JAX_NUM_CPU_DEVICES": "1", "HOME": str(self.home)} | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._processes.append(process)
        return process

    def run(self, index, command, **environment):
        """Returns what the command printed."""
        log = self.folder / f"{uuid.uuid4().hex}.log"
        assert self.start(index, command, log, **environment).wait(200) == 0, log.read_text()
        return log.read_text()

    def close(self):
        for namespace in (*self._hosts, self._switch):
            for pid in ip("netns", "pids", namespace).split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            ip("netns", "delete", namespace)
        for process in self._processes:
            process.wait()
