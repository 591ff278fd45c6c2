"""What a model is given: no value is left open, and every picture has its final size.

Workers unpickle these, so this module must not import OpenCV.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from shardstudio.requests.samplers import USUAL_CLIP_SKIP
from shardstudio.requests.tasks import Lora, Steering
from shardstudio.requests.tiling import Tiling


@dataclass(frozen=True, kw_only=True)
class Prepared:
    call: str  # as its pipeline names it
    size: tuple[int, int]
    steps: int
    guidance: float
    loras: tuple[Lora, ...] = ()
    negative_prompt: str = ""
    emphasis: bool = False
    sampler: str = "default"
    clip_skip: int = USUAL_CLIP_SKIP
    prompt_parts: int = 1  # the most times over that the text encoders are filled
    prompt_tokens: int = 0  # the most that a prompt may have, where it is not padded
    schedule: Mapping[str, Any] = field(default_factory=dict)  # changes to the scheduler's settings
    notices: tuple[str, ...] = ()  # how its pictures were read


@dataclass(frozen=True)
class ControlMap:
    image: Image.Image
    scale: float
    start: float
    end: float
    mode: int | None


@dataclass(frozen=True, kw_only=True)
class DrawInputs(Prepared):
    controls: tuple[ControlMap, ...] = ()
    init_image: Image.Image | None = None
    strength: float = 1.0


@dataclass(frozen=True, kw_only=True)
class TiledInputs(DrawInputs):
    """Those of any tile of an upscale."""

    tiling: Tiling
    steering: tuple[Steering, ...]  # how to make each control's map


@dataclass(frozen=True, kw_only=True)
class InpaintInputs(Prepared):
    image: Image.Image
    mask: Image.Image
    strength: float


@dataclass(frozen=True, kw_only=True)
class EditInputs(Prepared):
    references: tuple[Image.Image, ...] = ()
    reference_side: int = 1024  # each has about so many pixels squared
