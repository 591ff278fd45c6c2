"""Takes the time limit off Gradio's start, which a busy machine can miss."""

import threading
import time
from typing import Any

from gradio import http_server
from gradio.exceptions import ServerFailedToStartError


def wait_as_long_as_it_takes() -> None:
    """Gradio gives its server five seconds, and then says that the port is taken."""
    http_server.Server.run_in_thread = _run_in_thread


def _run_in_thread(server: Any) -> None:
    server.reloader = None  # it would reload only a page that app.py itself holds
    server.thread = threading.Thread(target=server.run, daemon=True)
    server.thread.start()
    while server.thread.is_alive() and not server.started:
        time.sleep(0.01)
    if not server.started:
        raise ServerFailedToStartError
