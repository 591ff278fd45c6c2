"""Requests, which check themselves.

A field left as ``None`` takes the model's recommended value.
"""

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from app.errors import BadInput

PREPROCESSORS = ("none", "canny", "depth", "gray", "blur")
FITS = ("crop", "pad")
SAMPLERS = ("default", "euler", "euler-a", "dpm++-2m", "dpm++-2m-karras", "ddim", "unipc")
# The fields of InpaintRequest that a flag or a control gives as they are.
INPAINT_OPTIONS = (
    "negative_prompt",
    "strength",
    "sampler",
    "invert",
    "grow",
    "feather",
    "whole",
    "context",
)
SIDES = ("left", "top", "right", "bottom")
MAX_SEED = 2**53 - 1  # the largest that survives a browser
PictureSource = Path | Image.Image


def _number(owner: Any, name: str, low: float, high: float, *, whole: bool = False) -> None:
    """Check a field and store it as a plain Python number, which diffusers insists on."""
    value = getattr(owner, name)
    if value is None and type(owner).__dataclass_fields__[name].default is None:
        return
    label = f"{getattr(owner, 'label', '')}{name}".replace("_", " ")
    object.__setattr__(owner, name, _checked(label, value, low, high, whole))


def _checked(label: str, value: Any, low: float, high: float, whole: bool) -> Any:
    valid = isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high
    if not valid or (whole and not isinstance(value, Integral) and value != int(value)):
        kind = "a whole number" if whole else "a number"
        raise BadInput(f"{label} is {value!r}. Use {kind} from {low} to {high}.")
    return int(value) if whole else float(value)


def _choice(name: str, value: Any, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise BadInput(f"{name} {value!r} is unknown. Use one of {', '.join(allowed)}.")


@dataclass(frozen=True)
class Lora:
    label: ClassVar[str] = "LoRA "
    source: str
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not self.source:
            raise BadInput("LoRA has no file. Give it as FILE or FILE:WEIGHT.")
        _number(self, "weight", -4, 4)


@dataclass(frozen=True, kw_only=True)
class Control:
    label: ClassVar[str] = "control "
    image: PictureSource
    controlnet: str | None = None
    preprocess: str | None = None
    scale: float | None = None
    start: float = 0.0
    end: float | None = None
    mode: int | None = None
    canny_low: int = 100
    canny_high: int = 200

    def __post_init__(self) -> None:
        if self.image is None:
            raise BadInput("image is missing. Add the picture that should steer Flux.")
        if self.preprocess is not None:
            _choice("preprocess", self.preprocess, PREPROCESSORS)
        _number(self, "scale", 0, 2)
        _number(self, "start", 0, 1)
        _number(self, "end", 0, 1)
        _number(self, "mode", 0, 99, whole=True)
        _number(self, "canny_low", 0, 1000, whole=True)
        _number(self, "canny_high", 0, 1000, whole=True)
        if self.end is not None and self.start >= self.end:
            raise BadInput(f"control start ({self.start}) must be below control end ({self.end}).")
        if self.canny_low > self.canny_high:
            raise BadInput(
                f"canny low ({self.canny_low}) must not be above canny high ({self.canny_high})."
            )


@dataclass(frozen=True, kw_only=True)
class Request:
    kind: ClassVar[str]
    prompts: tuple[str, ...] = ("",)
    model: str | None = None
    base: str | None = None  # supplies what a single-file model lacks
    vae: str | None = None
    loras: tuple[Lora, ...] = ()
    size: tuple[int, int] | None = None  # None follows the picture's shape
    steps: int | None = None
    guidance: float | None = None
    seed: int | None = None  # None draws one
    count: int = 1  # for each prompt

    def __post_init__(self) -> None:
        if not self.prompts or isinstance(self.prompts, str):
            raise BadInput("prompts must be a list of at least one prompt.")
        for prompt in self.prompts:
            _text("prompt", prompt)
        _number(self, "steps", 1, 1000, whole=True)
        _number(self, "guidance", 0, 50)  # from 66, Flux overflows float16
        _number(self, "seed", 0, MAX_SEED, whole=True)
        _number(self, "count", 1, 10_000, whole=True)
        if self.size is not None:
            sides = zip(("width", "height"), self.size, strict=True)
            size = tuple(_checked(f"size: {side}", n, 16, 16384, True) for side, n in sides)
            object.__setattr__(self, "size", size)

    @property
    def pictures(self) -> int:
        return len(self.prompts) * self.count


def _text(name: str, value: Any) -> None:
    try:
        value.encode()
    except (AttributeError, UnicodeError):
        raise BadInput(f"{name} is not valid text. Type it again, or save it as UTF-8.") from None


@dataclass(frozen=True, kw_only=True)
class FluxRequest(Request):
    kind = "flux"
    controls: tuple[Control, ...]
    fit: str = "crop"

    def __post_init__(self) -> None:
        super().__post_init__()
        _choice("fit", self.fit, FITS)
        if not 1 <= len(self.controls) <= 2:
            raise BadInput(f"There are {len(self.controls)} controls. Use one or two.")


@dataclass(frozen=True, kw_only=True)
class InpaintRequest(Request):
    kind = "inpaint"
    image: PictureSource
    mask: PictureSource | None = None
    negative_prompt: str = ""
    strength: float | None = None
    sampler: str = "default"
    invert: bool = False
    grow: int = 0
    feather: int = 0
    whole: bool = False  # work on the whole picture, not on the masked region
    context: float = 0.25  # round the mask, as a share of its longer side
    outpaint: tuple[int, int, int, int] = (0, 0, 0, 0)  # pixels, in the order of SIDES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image is None:
            raise BadInput("image is missing. Add the picture to repaint.")
        _text("negative prompt", self.negative_prompt)
        _choice("sampler", self.sampler, SAMPLERS)
        _number(self, "strength", 0.01, 1)
        _number(self, "grow", 0, 1024, whole=True)
        _number(self, "feather", 0, 1024, whole=True)
        _number(self, "context", 0, 4)
        sides = zip(SIDES, self.outpaint, strict=True)
        amounts = tuple(_checked(f"outpaint {side}", n, 0, 8192, True) for side, n in sides)
        object.__setattr__(self, "outpaint", amounts)
        if self.mask is None and not any(amounts):
            raise BadInput("mask is missing. Paint or give the area to repaint, or outpaint.")
        if self.steps and self.strength and int(self.steps * self.strength) < 1:
            raise BadInput(
                f"{self.steps} steps at strength {self.strength} leave no step to run. "
                "Raise steps or strength."
            )
