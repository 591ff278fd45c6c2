"""Starts processes that Ctrl-C cannot reach.

A terminal sends it to every process of the app. The parent ends the others, but one that is still
importing would first print a traceback. A new process inherits the signals that are blocked.
"""

import atexit
import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from shardstudio.errors import StudioError


def start(context: Any, process: Any) -> None:
    forks = context.get_start_method() == "forkserver"
    try:
        # Of a fork, only the server's own start is shielded, since it may take seconds to answer.
        with _interrupts_blocked():
            if forks:
                multiprocessing.forkserver.ensure_running()
            else:
                process.start()
        if forks:
            process.start()
    except (EOFError, OSError) as error:  # the fork server was ended, or the host is full
        raise StudioError(
            f"A worker process could not start ({error}). Free some host memory, and try again."
        ) from None


@functools.cache
def fork_server() -> Future[None]:
    """Starts the fork server. The future is done when its imports are, seconds later."""
    ready, context = Future[None](), multiprocessing.get_context("forkserver")

    def fork_once() -> None:
        try:
            start(context, idle := context.Process(daemon=True))
        except Exception as error:
            fork_server.cache_clear()  # the next job tries again
            ready.set_exception(error)
        else:
            idle.join()
            ready.set_result(None)

    atexit.register(_end_fork_server_unless, ready)
    threading.Thread(target=fork_once, daemon=True).start()
    return ready


def _end_fork_server_unless(ready: Future[None]) -> None:
    """It ends with its parent only once it is ready, and would hold a `| tee` open until then."""
    server: Any = multiprocessing.forkserver._forkserver  # it has no public handle
    if not ready.done() and (pid := server._forkserver_pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def _interrupts_blocked() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    multiprocessing.resource_tracker.ensure_running()  # first, as its start unblocks them
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
