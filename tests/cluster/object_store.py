"""SeaweedFS as an S3 server on loopback, and a relay in front of it that can fail for one client alone."""

import socket
import subprocess
import threading
import time
from contextlib import suppress

import portpicker

from tests.cluster.hosts import TOOLS, eventually, require_program

BUCKET = "runs"


class ObjectStore:
    def __init__(self, folder):
        self._folder = folder
        parts = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = {part: portpicker.pick_unused_port() for part in parts}
        self.port = self._ports["s3.port"]
        self.environment = {
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up-too",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        import s3fs

        command = [require_program(TOOLS / "weed"), "server", "-s3", f"-dir={self._folder}", "-master.telemetry=false"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
        command += ["-volume.max=100", *(f"-{part}={port}" for part, port in self._ports.items())]
        with (self._folder / "log").open("a") as log:
            self._server = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self.client = s3fs.S3FileSystem(endpoint_url=self.environment["AWS_ENDPOINT_URL"], use_listings_cache=False)

        def takes_writes():
            with suppress(Exception):
                self.client.makedirs(BUCKET, exist_ok=True)
                self.client.pipe(f"{BUCKET}/ready", b"ready" * 1000)
                return True

        eventually(takes_writes, (self._folder / "log").read_text, 120)

    def kill(self):
        self._server.kill()
        self._server.wait()


class Relay:
    def __init__(self, port):
        self._port, self.is_down = port, False
        self.cut_before = None  # Bytes at which a connection is cut, when they begin a packet.
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def outage(self, seconds):
        self.is_down = True
        time.sleep(seconds)
        self.is_down = False

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError), source:
            while (data := source.recv(2**16)) and not self.is_down:
                if self.cut_before and data.startswith(self.cut_before):
                    break
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
