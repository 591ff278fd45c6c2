"""A process that does picture work for the web process, one call at a time."""

import contextlib
import os
import queue
import signal
import threading
from multiprocessing.connection import Connection
from typing import Any

import psutil

_LOW_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 5)  # Windows has classes


def serve(connection: Connection) -> None:
    """Each message is a function and its arguments. Each answer is a result and an error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends us
    with contextlib.suppress(psutil.AccessDenied):  # it may be lower already
        psutil.Process().nice(_LOW_PRIORITY)  # so that the page answers first
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(connection.recv())
        finally:
            os._exit(0)  # the parent is gone

    threading.Thread(target=listen, daemon=True).start()
    while True:
        connection.send(_answer(*calls.get()))


def _answer(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error
