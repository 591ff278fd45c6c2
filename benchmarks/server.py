"""A shared server with the demo models, on loopback. It reads /proc, and so needs Linux."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.visitor import Visitor

PORT = "7893"
_KEYS = [f"key{number}" for number in range(20)]


class Server:
    def __init__(self, folder: Path) -> None:
        self.data, self._folder = folder / "data", folder
        self.megabytes: list[float] = []
        self.start()

    def start(self) -> None:
        flags = ["--public", "--demo", "--virtual-gpus", "2", "--api-keys", ",".join(_KEYS)]
        flags += ["--port", PORT, "--data-dir", str(self.data)]
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).parents[1] / "app.py", *flags],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(self._folder)},
        )
        assert self._process.stdout and "Shard Studio is at" in self._process.stdout.readline()

    def stop(self, kill: bool = False) -> None:
        """Notes the most memory that the web process ever had."""
        self.megabytes.append(self.memory_bytes("VmHWM") / 1e6)
        self._process.kill() if kill else self._process.terminate()
        self._process.communicate()

    def memory_bytes(self, figure: str = "VmRSS") -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition(f"{figure}:")[2].split()[0]) * 1024

    def workers(self) -> list[psutil.Process]:
        children = psutil.Process(self._process.pid).children()
        return [worker for child in children for worker in child.children()]

    def visitors(self, count: int) -> list[Visitor]:
        """Every other one has a key."""
        visitors = [Visitor(f"http://127.0.0.1:{PORT}") for _ in range(count)]
        for visitor, key in zip(visitors[::2], _KEYS, strict=False):
            visitor.use_key(key)
        return visitors
