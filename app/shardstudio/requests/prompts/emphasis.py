"""``(word:1.3)``, ``(word)``, ``[word]`` and ``BREAK``, as Automatic1111 and Forge read them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardstudio.errors import BadInput

_STEP = 1.1
_MOST_WEIGHT = 1000  # far beyond any use, and near where 16 bits overflow
_FACTORS, _OPENERS = {"(": _STEP, "[": 1 / _STEP}, {")": "(", "]": "["}
_WEIGHT = r":\s*([+-]?(?:\d+\.?\d*|\.\d+))\s*\)"
_TOKEN = re.compile(rf"\\[()\[\]\\]|{_WEIGHT}|\bBREAK\b|.", re.DOTALL)
_SYNTAX = re.compile(r"\([^()]+\)|\[[^\[\]]+\]|\bBREAK\b")
_SCHEDULING = re.compile(r"\[[^\[\]]*(:\s*[\d.]+\s*|\|[^\[\]]*)\]")


class Run(NamedTuple):
    text: str
    weight: float


def parse(prompt: str) -> list[list[Run]]:
    """The parts between BREAKs, at least one. A bracket that is left open lasts to the end."""
    texts: list[str | None] = []  # None is a BREAK
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def weigh(start: int, factor: float) -> None:
        weights[start:] = [weight * factor for weight in weights[start:]]

    for found in _TOKEN.finditer(prompt):
        token, opener = found[0], _OPENERS.get(found[0][-1])
        if token in opened:
            opened[token].append(len(texts))
        elif opener and opened[opener] and token[0] != "\\":
            weigh(opened[opener].pop(), float(found[1]) if found[1] else _FACTORS[opener])
        else:
            unescaped = token[-1] if token[0] == "\\" else token
            texts.append(None if token == "BREAK" else unescaped)
            weights.append(1.0)
    for opener, starts in opened.items():
        for start in starts:
            weigh(start, _FACTORS[opener])
    if not all(abs(weight) <= _MOST_WEIGHT for weight in weights):
        raise BadInput(
            f"A word of the prompt has a weight of over {_MOST_WEIGHT}. Write one such as "
            "(word:1.3), or close the brackets before it."
        )
    parts = itertools.groupby(zip(texts, weights, strict=True), key=lambda pair: pair[0] is None)
    runs = (_runs(part) for is_break, part in parts if not is_break)
    return [part for part in runs if any(run.text.strip() for run in part)] or [[Run("", 1.0)]]


def _runs(pairs: Iterable[tuple[str | None, float]]) -> list[Run]:
    groups = itertools.groupby(pairs, key=lambda pair: pair[1])
    return [Run("".join(text or "" for text, _ in group), weight) for weight, group in groups]


def literal(prompt: str) -> str:
    """What ``parse`` reads as the prompt's plain words. CLIP does not tell capitals apart."""
    return re.sub(r"[()\[\]\\]", r"\\\g<0>", prompt).replace("BREAK", "break")


def notices(texts: Sequence[str], is_read: bool, can_be_read: bool) -> Iterator[str]:
    """Raises BadInput for weights that cannot be used."""
    joined = "\n".join(texts)
    if is_read:
        for text in texts:
            parse(text)
        if found := _SCHEDULING.search(joined):
            yield f"Prompt editing is not supported, so {found[0]} is read as weakened words."
    elif found := _SYNTAX.search(joined):
        remedy = "Switch emphasis on" if can_be_read else "Choose SDXL"
        yield (
            f"{found[0][:60]} in the prompt is read as plain text. {remedy} for weights and BREAK."
        )
