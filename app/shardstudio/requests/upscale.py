"""The request to enlarge a picture, and to redraw it in tiles."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from shardstudio.requests.options import CONFIG, Model, Number, PictureSource
from shardstudio.requests.samplers import USUAL_CLIP_SKIP
from shardstudio.requests.tasks import (
    ClipSkip,
    Emphasis,
    Lookup,
    NegativePrompt,
    Request,
    Sampler,
    Steering,
    nets_of,
    wanted_controls,
    with_nets,
)

LANCZOS = "lanczos"


def _none_for_lanczos(name: Any) -> Any:
    return None if isinstance(name, str) and name.lower() == LANCZOS else name


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class UpscaleRequest(Request):
    """Its size is that of a tile, and an empty prompt stands for the picture's own."""

    kind = endpoint = "upscale"
    summary = "Enlarge a picture, and redraw it in tiles of --size, by default with its own prompt."
    is_tiled = True

    image: Annotated[PictureSource, Field(description="the picture to enlarge")]
    scale: Annotated[Number, Field(ge=1, le=4, description="how many times as wide it gets")] = 2.0
    strength: Annotated[
        Number | None,
        Field(ge=0, le=1, description="how much of each tile to redraw; 0 only enlarges"),
    ] = None
    upscaler: Annotated[
        str | None,
        Model("upscaler"),
        BeforeValidator(_none_for_lanczos),
        Field(description=f"an ESRGAN-like model for the first pass (default: {LANCZOS})"),
    ] = None
    controls: Annotated[
        tuple[Steering, ...],
        Field(max_length=1, description="a control, whose map is made of the picture itself"),
        BeforeValidator(wanted_controls),
    ] = ()
    negative_prompt: NegativePrompt = ""
    sampler: Sampler = "default"
    emphasis: Emphasis = True
    clip_skip: ClipSkip = USUAL_CLIP_SKIP

    @property
    def photo(self) -> PictureSource:
        return self.image

    @property
    def controlnets(self) -> tuple[str, ...]:
        return nets_of(self.controls)

    def with_models(self, lookup: Lookup) -> Self:
        upscaler = lookup(self.upscaler, "upscaler") if self.upscaler else None
        controls = with_nets(self.controls, lookup)
        return replace(super().with_models(lookup), upscaler=upscaler, controls=controls)
