"""Errors whose text is written for the user: it names the cause and the remedy."""

import re
from collections.abc import Mapping

# Only torch's allocator raises OutOfMemoryError. The driver, cuBLAS, cuDNN and NCCL take memory
# themselves, and their failures are plain RuntimeErrors. WSL's driver says "device not ready".
OUT_OF_MEMORY = re.compile(
    r"out of memory|_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|Failed to CUDA calloc"
    r"|device not ready"
)

# The folders of an absolute path. Prose has slashes too, so a name before one has few words, and
# goes no further than a file's suffix or a comma. OSError doubles backslashes.
_BEFORE_SLASH = r"""(?:[^\s/\\".,:;]+\.? ){0,3}[^\s/\\"]+(?<!')/"""
_BEFORE_BACKSLASH = r"""[^\\/:*?"<>|\n]+\\+"""
_DRIVE_OR_HOST = r"(?<![\w.\\])(?:\\+\?\\+)?(?:[A-Za-z]:[\\/]+|\\+(?=[^\\\s]+\\))"
_WINDOWS_FOLDERS = re.compile(rf"{_DRIVE_OR_HOST}(?:{_BEFORE_BACKSLASH})*(?:{_BEFORE_SLASH})*")
_POSIX_FOLDERS = re.compile(rf"""(?<![\w:/.])//?[^\s/"]+/(?:{_BEFORE_SLASH})*(?=[^\s/])""")


class StudioError(Exception):
    """A job could not be done."""


class BadInput(StudioError):
    """The request, a setting or a file is wrong; the same again would fail again."""


class ModelError(BadInput):
    """A model is gated, missing, incomplete or of the wrong kind."""


class DoesNotFit(BadInput):
    """No plan fits the selected GPUs, or the strategy cannot work on them."""


class QueueFull(BadInput):
    """The same will be accepted once some jobs have ended."""


class OverQuota(BadInput):
    """A visitor's pictures have no room until some are deleted."""


class CannotWrite(StudioError):
    """A folder is full or read-only. The same will work once that is mended."""


class StopRequested(Exception):
    """Unwinds a task that was cancelled."""


class CollectivesFailed(Exception):
    """The ranks of a group cannot exchange data correctly."""


class KernelsFailed(Exception):
    """Fused kernels failed their test, and the plan that counted on them must be made again."""

    def __init__(self, faults: Mapping[int, Mapping[str, str]]) -> None:
        """``faults`` has the reasons, by card and by kernel."""
        sentences = (
            f"The kernel {name} failed its test on GPU {card}, and is not used there ({fault})."
            for card, own in faults.items()
            for name, fault in own.items()
        )
        super().__init__(" ".join(sentences))
        self.faults = faults


def printable(text: str) -> str:
    """For text of a file's, which may reach a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def without_tokens(text: str) -> str:
    return re.sub(r"\bhf_\w{8,}", "[token]", text)


def without_secrets(text: str) -> str:
    """Libraries put paths, and sometimes tokens, into their errors, and visitors read these."""
    return _POSIX_FOLDERS.sub("", _WINDOWS_FOLDERS.sub("", without_tokens(text)))
