"""The app as users start it, on a free loopback port."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.jobs import wait_until

ROOT = Path(__file__).parents[2]


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


class Server:
    def __init__(self, folder, *flags, launcher=(ROOT / "app.py",), **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.address, self.data, self.log = (
            f"http://127.0.0.1:{port}",
            folder / "data",
            folder / "log",
        )
        settings = {
            "SHARD_HOST": "127.0.0.1",
            "SHARD_PORT": str(port),
            "SHARD_DATA_DIR": str(self.data),
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *launcher, *flags],
                cwd=ROOT,
                env=os.environ | settings | environment,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        wait_until(
            lambda: "Shard Studio is at" in self.log.read_text() or self.process.poll() is not None
        )
        assert self.process.poll() is None, self.log.read_text()
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop(signal.SIGTERM)

    def stop(self, sent):
        """Fails if any process outlives the server."""
        workers = self.descendants()
        self.process.send_signal(sent)
        self.process.wait(30)
        wait_until(lambda: not any(map(running, workers)), 30)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def pictures(self):
        return sorted(self.data.glob("*.png"), key=lambda path: path.stat().st_mtime_ns)
