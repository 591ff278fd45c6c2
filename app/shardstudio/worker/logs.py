"""The workers' shared log file: tracebacks, crashes, and what the libraries warn of."""

import contextlib
import faulthandler
import logging
import os
import re
import sys
from pathlib import Path

from shardstudio.errors import without_tokens

_MOST_BYTES = 5 * 2**20  # then it becomes the one older file that is kept
# diffusers ends this warning with the words that did not fit.
_QUOTED_PROMPT = re.compile(r"(your input was truncated[^:]*):.*", re.DOTALL)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """People paste this into bug reports, and it outlasts a deleted picture."""
        text = _QUOTED_PROMPT.sub(r"\1", without_tokens(super().format(record)))
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def start(path: Path) -> None:
    """Where the file cannot be written, standard error takes its place."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            if path.stat().st_size > _MOST_BYTES:
                path.replace(path.with_suffix(".old.log"))
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:
        descriptor = os.dup(2)
    # NCCL prints to standard output, which belongs to the command line's results.
    os.dup2(descriptor, 1)
    faulthandler.enable(descriptor)
    stream = os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace", buffering=1)
    sys.stdout = stream  # on Windows the old one can write only to a console
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("shardstudio").setLevel(logging.INFO)
    logging.captureWarnings(True)


def take_over_libraries() -> None:
    """Each prints for itself once imported, with advice that is meant for people who call it."""
    for logger in list(logging.root.manager.loggerDict.values()):
        if not isinstance(logger, logging.Logger):
            continue
        if printing := [h for h in logger.handlers if type(h) is logging.StreamHandler]:
            logger.handlers = [handler for handler in logger.handlers if handler not in printing]
            logger.propagate = True
            logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
