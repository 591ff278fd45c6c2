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

# Windows sends Ctrl-C only to a whole console, so the server has its own, and this joins it.
_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)
_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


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
                creationflags=_CONSOLE,
            )

    @property
    def output(self):
        return self.log.read_text("utf-8")

    def __enter__(self):
        wait_until(
            lambda: "Shard Studio is at" in self.output or self.process.poll() is not None, 180
        )
        assert self.process.poll() is None, self.output
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.terminate()

    def terminate(self):
        self._stop(self.process.terminate)

    def kill(self):
        self._stop(self.process.kill)

    def interrupt(self):
        if sys.platform == "win32":
            command = [sys.executable, "-c", _PRESS_CTRL_C, str(self.process.pid)]
            self._stop(lambda: subprocess.check_call(command))
        else:
            self._stop(lambda: self.process.send_signal(signal.SIGINT))

    def _stop(self, send):
        """Fails if any process outlives the server."""
        workers = self.descendants()
        send()
        self.process.wait(30)
        wait_until(lambda: not any(map(running, workers)), 30)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def pictures(self):
        return sorted(self.data.glob("*.png"), key=lambda path: path.stat().st_mtime_ns)
