"""Forks the workers that the app would spawn. A spawned one spends ten seconds on its imports."""

import functools
import os
from pathlib import Path

from shardstudio.engine.fleet import processes
from shardstudio.worker import entry

# A CPU does not heat up as a card does, so it need not be measured for seconds.
BRIEF_MEASURING = {"_HEATING_SECONDS": 0.01, "_TIMED_SECONDS": 0.05, "_BURST_SECONDS": 0.001}


def fork_all(monkeypatch):
    monkeypatch.setattr(processes, "_context", lambda virtual, real=processes._context: real(True))
    monkeypatch.setattr(processes, "entry", _Entry())


class _Entry:
    @property
    def work(self):
        return functools.partial(_as_if_spawned, dict(os.environ))


def _as_if_spawned(environment, *arguments):
    """With the variables that its parent has now, and after the code of ``in_workers``."""
    os.environ.clear()
    os.environ.update(environment)
    folder, *_ = environment.get("PYTHONPATH", "").split(os.pathsep)
    if (code := Path(folder, "sitecustomize.py")).exists():
        exec(code.read_text(), {})
    entry.work(*arguments)
