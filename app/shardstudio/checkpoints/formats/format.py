"""What a weight format must say without torch: how to detect it, and what it costs."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from shardstudio.checkpoints.files.headers import Entry

_MOST_JSON_BYTES = 4096


class Unsupported(Exception):
    """Its text names a quantisation."""


@dataclass(frozen=True)
class Stored:
    """One weight of a file, with its true shape."""

    shape: tuple[int, ...]
    data: Entry
    format: "Format"
    block: int = 1  # columns that are quantised together
    extras: Mapping[str, Entry] = field(default_factory=dict)  # its scales, by role
    state: Mapping[str, Any] = field(default_factory=dict)  # the format's own

    @property
    def size_bytes(self) -> int:
        """On a card."""
        return self.data.end - self.data.start + self.format.scale_bytes(self)


@dataclass
class Header:
    path: Path
    entries: Mapping[str, Entry]
    weights: list[str]  # the keys that no format names as a companion

    def beside(self, key: str, *suffixes: str) -> Entry | None:
        """The tensor of a weight's layer whose name ends in one of the suffixes."""
        layer = key.removesuffix(".weight")
        keys = (layer + suffix for suffix in suffixes if layer != key)
        return next((self.entries[key] for key in keys if key in self.entries), None)

    def json_bytes(self, entry: Entry) -> bytes:
        with self.path.open("rb") as file:
            file.seek(entry.start)
            return file.read(min(entry.end - entry.start, _MOST_JSON_BYTES))

    def refuse_unknown_scales(self, key: str, scheme: str) -> None:
        if unknown := self._unknown_scales.get(key):
            raise Unsupported(f"{scheme} with scales of an unknown kind, such as {unknown}")

    @functools.cached_property
    def _unknown_scales(self) -> dict[str, str]:
        """By the key of their layer's weight."""
        scales = (key for key in reversed(self.weights) if "scale" in key.rpartition(".")[2])
        return {key.rpartition(".")[0].removesuffix(".weight") + ".weight": key for key in scales}


@dataclass(frozen=True)
class Format:
    name: str
    # What dequantising takes, in bytes for each weight. Both are counted, at 16 bits.
    scratch: int = 0  # beside the result
    traffic: int = 0

    half: ClassVar[str] = "formats:Native"  # its module and Packed class, in runtime.weights
    companions: ClassVar[tuple[str, ...]] = ()  # how the names of its other tensors end
    is_native: ClassVar[bool] = False  # torch has its values as a dtype, so any layer can load it

    # These are for a format that a setting converts a denoiser's blocks to, as they load.
    setting: ClassVar[str | None] = None  # the field of Hardware
    dtype: ClassVar[str | None] = None  # torch's name for what their matrices become
    weight_bytes: ClassVar[int] = 0
    note: ClassVar[str | None] = None  # for a plan that uses it

    @property
    def title(self) -> str:
        return self.name

    @property
    def is_converted(self) -> bool:
        """Such a block is widened whole for each call, and cannot be streamed from its file."""
        return self.dtype is not None

    def detect(self, header: Header, key: str) -> Stored | None:
        """None if the weight has another format. Raises Unsupported if it only resembles this."""
        return None

    def check_markers(self, header: Header, markers: str) -> None:
        """``markers`` is the JSON in which ComfyUI's files say how their layers are kept."""
        if re.search(r'"convrot":\s*true', markers):
            raise Unsupported("rotated values (convrot)")

    def scale_bytes(self, weight: Stored) -> int:
        """What it has on a card beside its data."""
        return 0

    def private_bytes(self, weight: Stored) -> int:
        """What is worked out as it loads, and so cannot stream from the file."""
        return 0

    def speedup(self, card_name: str, capability: tuple[int, int]) -> float:
        """The rate of its products on a card, over that of plain weights."""
        return 1.0
