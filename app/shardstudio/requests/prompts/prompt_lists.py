"""Lists of prompts, one a line, from text or from a file as an editor saved it."""

import re
from collections.abc import Callable
from pathlib import Path

import charset_normalizer
from charset_normalizer import CharsetMatch

from shardstudio.errors import BadInput

_MAX_BYTES = 2**20
_DOCUMENTS = (b"{\\rtf", b"%PDF", b"PK\x03\x04")  # the last is Word's, and any other zip
# What editors save. A list is short, so the rare encodings would often win by chance.
_ENCODINGS = [
    *("ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)),
    "gb18030",
]
_MOST_MESS = 100  # none is ruled out for looking odd, since prompts mix scripts and symbols


def split_prompts(text: str) -> tuple[str, ...]:
    # Joined files have byte order marks in the middle, and DOS editors end with Ctrl-Z.
    text = re.sub("[\ufeff\u200b\x1a]", "", text).replace("\xa0", " ")
    lines = (line.strip() for line in text.splitlines())
    if not (prompts := tuple(filter(None, lines))):
        raise BadInput("The list of prompts is empty. Write one prompt on each line.")
    return prompts


def read_prompts(path: Path, notify: Callable[[str], object] | None = None) -> tuple[str, ...]:
    """``notify`` gets a sentence for the user if the encoding is a guess."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"The list '{path.name}' cannot be opened: {error.strerror}.") from None
    not_text = BadInput(
        f"The list '{path.name}' is not a plain text file under 1 MiB. Save it as UTF-8 text."
    )
    if len(data) > _MAX_BYTES or data.startswith(_DOCUMENTS):
        raise not_text
    # Not preemptive: a prompt that says "coding: latin-1" declares nothing.
    matches = charset_normalizer.from_bytes(
        data, threshold=_MOST_MESS, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    match = max(matches, key=lambda match: _preference(match, matches[0]), default=None)
    if match is None or re.search("[\x00-\x08]", str(match)):
        raise not_text
    prompts = split_prompts(str(match))
    if notify and not _is_surely_unicode(match):
        example = next((prompt for prompt in prompts if not prompt.isascii()), prompts[0])
        notify(
            f"{path.name} was read as {match.encoding}, which is a guess: “{example[:60]}”. "
            "If that looks wrong, save the file as UTF-8, or paste its text into the page."
        )
    return prompts


def _preference(match: CharsetMatch, best: CharsetMatch) -> tuple[bool, int, bool]:
    """Code pages often tie on a short list. Then letters beat symbols, and Western is commonest."""
    is_tied = (match.chaos, match.coherence) == (best.chaos, best.coherence)
    letters = sum(map(str.isalpha, str(match))) if is_tied else -1
    return _is_utf_8(match), letters, "cp1252" in match.could_be_from_charset


def _is_utf_8(match: CharsetMatch) -> bool:
    """Text in another encoding is hardly ever valid UTF-8, however much better it scores."""
    return "utf_8" in match.could_be_from_charset and b"\0" not in match.raw


def _is_surely_unicode(match: CharsetMatch) -> bool:
    if match.encoding.startswith(("utf_16", "utf_32")):
        # Almost any even number of bytes passes for UTF-16. Real lines end with a zero byte.
        return match.bom or b"\0" in match.raw
    return match.encoding in ("ascii", "utf_8")
