"""Errors whose text is written for the user: it names the cause and the remedy."""

import re


class StudioError(Exception):
    """A job could not be done."""


class BadInput(StudioError):
    """The request, a setting or a file is wrong; the same again would fail again."""


class ModelError(BadInput):
    """A model is gated, missing, incomplete or of the wrong kind."""


class DoesNotFit(BadInput):
    """No plan fits the selected GPUs, or the strategy cannot work on them."""


class CannotWrite(StudioError):
    """A folder is full or read-only. The same will work once that is mended."""


class StopRequested(Exception):
    """Unwinds a task that was cancelled."""


class CollectivesFailed(Exception):
    """The ranks of a group cannot exchange data correctly."""


def without_tokens(text: str) -> str:
    return re.sub(r"\bhf_\w{8,}", "[token]", text)


def without_secrets(text: str) -> str:
    """Libraries put paths, and sometimes tokens, into their errors, and visitors read these."""
    text = without_tokens(text)
    return re.sub(r"(?<![\w:/.])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\"]+)+[/\\](?=[^\s/\\])", "", text)
