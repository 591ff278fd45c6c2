"""Asks the Hub what a repository holds, and explains its refusals."""

import contextlib
import errno
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import huggingface_hub
from huggingface_hub import errors as hub_errors

from shardstudio import system
from shardstudio.errors import ModelError, StudioError, without_tokens

REPO_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
TIMEOUT_SECONDS = 20
_SENTENCE_CHARACTERS = 300


class Unreachable(StudioError):
    """The Hub gave no answer that says anything about the repository."""


class CommitGone(ModelError):
    """The repository's history was rewritten."""


@dataclass(frozen=True)
class Listing:
    commit: str
    sizes: Mapping[str, int]
    blobs: Mapping[str, str]  # what the cache calls each file's content


_listings: dict[tuple[str, str | None], Listing] = {}


def listing(repo: str, commit: str | None = None) -> Listing:
    """The files of a commit, or of the latest. A process asks for each once."""
    if (repo, commit) not in _listings:
        with errors_explained(repo):
            info = huggingface_hub.model_info(
                repo, revision=commit, files_metadata=True, timeout=TIMEOUT_SECONDS
            )
        files = info.siblings or ()
        sizes = {file.rfilename: file.size or 0 for file in files}
        blobs = {f.rfilename: f.lfs.sha256 if f.lfs else f.blob_id or "" for f in files}
        found = Listing(info.sha or "main", sizes, blobs)
        _listings[repo, commit] = _listings[repo, found.commit] = found
    return _listings[repo, commit]


@contextlib.contextmanager
def errors_explained(repo: str) -> Iterator[None]:
    try:
        yield
    except StudioError:
        raise
    except Exception as error:  # the HTTP and Xet clients each have errors of their own
        raise _explained(repo, error) from error


def _explained(repo: str, error: Exception) -> StudioError:
    if getattr(error, "errno", None) == errno.ENOSPC:
        return StudioError(
            f"The disk filled up while downloading {repo}. Free some space, or point HF_HOME "
            "at a larger disk."
        )
    # The client reports most refusals as a lost connection, with the answer as the cause.
    answer = next(
        (e for e in (error, error.__cause__) if isinstance(e, hub_errors.HfHubHTTPError)), None
    )
    status = answer.response.status_code if answer else None
    over_quota = status == 402 or isinstance(answer, hub_errors.EgressLimitError)
    said = _sentence(answer) if answer and (over_quota or status == 403) else ""
    if isinstance(answer, hub_errors.GatedRepoError):
        return ModelError(
            f"{repo} is gated.{said} Accept its licence at https://huggingface.co/{repo}, then "
            "set HF_TOKEN to a token of that account (or run "
            f"`{system.tool_text('hf')} auth login`) and start again."
        )
    if over_quota or status == 403:
        remedy = (
            "Check the account's plan and quota at https://huggingface.co/settings/billing"
            if over_quota
            else "Check what HF_TOKEN may read at https://huggingface.co/settings/tokens"
        )
        return ModelError(f"{repo} was refused (HTTP {status}).{said} {remedy}, then try again.")
    if isinstance(answer, hub_errors.RevisionNotFoundError):
        return CommitGone(
            f"The Hub no longer has this version of {repo}. Start again to take the latest."
        )
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return ModelError(
            f"{repo} was not found, on the Hub or as a folder. Check the spelling; a private "
            "model needs HF_TOKEN."
        )
    if huggingface_hub.is_offline_mode():
        return Unreachable(f"{repo} is not all on this disk. {offline_text()}")
    cause = f"HTTP {status}" if status else type(error).__name__
    return Unreachable(
        f"{repo} could not be downloaded ({cause}). Check the connection and HF_TOKEN, "
        "then try again; finished files are kept."
    )


def offline_text() -> str:
    """The client reads either variable."""
    name = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
    return f"{name} is set, so nothing can be downloaded. Unset it and start again."


def _sentence(answer: hub_errors.HfHubHTTPError) -> str:
    """The server's own words, fit for a terminal and for a visitor's page."""
    text = answer.server_message or ""
    # A mirror's token need not look like the Hub's.
    if token := answer.response.request.headers.get("Authorization", "").removeprefix("Bearer "):
        text = text.replace(token, "[token]")
    text = re.sub(r"<[^<>]*>|[<>]", " ", without_tokens(text)[: 10 * _SENTENCE_CHARACTERS])
    text = "".join(character if character.isprintable() else " " for character in text)
    text = textwrap.shorten(text, _SENTENCE_CHARACTERS, placeholder="...")
    return f' The Hub says: "{text}"' if text else ""
