"""What another tool's picture says, before any of it is checked or looked up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardstudio.errors import printable

ENCODERS = ("text_encoder", "text_encoder_2")
_MOST_LISTED, _MOST_SHOWN = 8, 80


@dataclass
class Foreign:
    """An ``object`` is whatever the file had in that place, or None."""

    tool: str
    prompt: str | None = None  # in Automatic1111's syntax; None if it cannot be read
    negative_prompt: str | None = ""  # likewise
    steps: object = None
    cfg: object = None
    distilled_guidance: object = None
    seed: object = None
    size: tuple[object, object] | None = None
    sampler: str = ""
    schedule: str = ""  # as ComfyUI names it
    clip_skip: object = None
    strength: object = None  # None if it started from noise alone
    has_mask: bool = False
    has_controls: bool = False
    has_references: bool = False  # pictures that its text encoder was shown
    model: str = ""
    hides_model: bool = False  # it had one, and a note says why that cannot be told
    kind: str | None = None  # of the model, as far as the other settings tell
    encoder_node: str = ""  # the class of ComfyUI's node that read the prompt
    family: str = ""  # in that tool's own word
    # Each name, with the kinds of part that it may be.
    parts: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    loras: list[tuple[str, object]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def marks(self) -> list[str]:
        """What may tell its family, the surest first. Several families share a tool's word."""
        files = " ".join(name[-_MOST_SHOWN:] for name, _ in self.parts[:_MOST_LISTED])
        return [mark.lower() for mark in (self.encoder_node, files, self.family[:_MOST_SHOWN])]

    def lacks(self, feature: str) -> None:
        self.notes.append(f"{feature} is left out, as Shard Studio has no such setting.")

    def had_controls(self) -> None:
        self.has_controls = True
        self.notes.append(
            "ControlNets are not restored, as the file does not hold their pictures. Add them "
            "again to steer the model."
        )


def number(value: object) -> object:
    """The number that a text stands for. Anything else stays, for the request to refuse."""
    if isinstance(value, str):
        for parse in (int, float):
            try:
                return parse(value)
            except ValueError:
                continue
    return value


def shown(value: object) -> str:
    """Short and printable, for a note."""
    text = str(value)
    text = text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
    return printable(text)


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    text, more = ", ".join(map(shown, distinct[:_MOST_LISTED])), len(distinct) - _MOST_LISTED
    return f"{text} and {more} more" if more > 0 else text
