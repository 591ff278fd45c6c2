"""Upscaling, for any family that draws from an init image: each tile is such a drawing."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from shardstudio.checkpoints import Stack, catalog
from shardstudio.checkpoints.hub.sources import local_path
from shardstudio.errors import BadInput
from shardstudio.imaging import tiles
from shardstudio.imaging.control import maps
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io.reading import read_picture, upright_size
from shardstudio.imaging.metadata.any_tool import own_prompt
from shardstudio.pipelines.drawing import Drawing
from shardstudio.pipelines.pipeline import Finisher, MakeMap, Pipeline, given_or, no_map
from shardstudio.planning import Workload
from shardstudio.requests.options import PictureSource
from shardstudio.requests.prepared import DrawInputs, TiledInputs
from shardstudio.requests.rendering import MAP_MODELS
from shardstudio.requests.tasks import Control, DrawRequest, Steering
from shardstudio.requests.tiling import Tiling
from shardstudio.requests.upscale import UpscaleRequest

LONGEST_SIDE = 8192
MOST_TILES = 1024
_USUAL_STRENGTH, _DEMO_STRENGTH = 0.25, 0.1  # the toy model draws blobs above that
_BLANK = Image.new("RGB", (1, 1))
_SHARED = (UpscaleRequest.options().keys() & DrawRequest.options().keys()) - {
    "controls",
    "strength",
    "size",
}


class Upscaling(Pipeline[UpscaleRequest, TiledInputs]):
    request_type = UpscaleRequest

    def __init__(self, drawing: Drawing) -> None:
        self.drawing, self.kinds, self.call = drawing, drawing.kinds, drawing.call
        self.is_default = drawing.is_default
        self.unused_options = drawing.unused_options
        if not drawing.takes_init_with_control:
            self.unused_options += ("controls",)

    def notices(self, request: UpscaleRequest, stack: Stack) -> Iterator[str]:
        if request.strength != 0:
            yield from self.drawing.notices(_as_drawing(request, None), stack)
            if not all(prompt.strip() for prompt in request.prompts) and _own_prompt(request):
                yield "With no prompt given, the picture's own is used."

    def complete(self, request: UpscaleRequest, stack: Stack) -> UpscaleRequest:
        if request.controlnets and "controls" in self.unused_options:
            raise BadInput(f"{stack.family.title} upscales without a control. Leave it out.")
        if request.upscaler and not (file := local_path(request.upscaler)).is_file():
            raise BadInput(
                f"The upscaler {file.name!r} is not here. Give its path, or put it in "
                "upscale_models under --models-dir."
            )
        drawn = self.drawing.complete(_as_drawing(request, None), stack)
        shared = {name: getattr(drawn, name) for name in _SHARED}
        shared["prompts"] = [p if p.strip() else _own_prompt(request) for p in request.prompts]
        shared["controls"] = [
            {n: getattr(c, n) for n in Steering.options()} for c in drawn.controls
        ]
        return replace(request, **shared, strength=_strength(request))

    def prepare(self, request: UpscaleRequest, stack: Stack, make_map: MakeMap) -> TiledInputs:
        """Its pictures are blank, but for the maps that a model makes of the whole picture."""
        image, shape = request.image, upright_size(request.image)
        tiling = _tiling(request, stack, shape)
        is_drawn = request.strength != 0
        drawn = _as_drawing(request, tiling.tile if is_drawn else None)
        inputs = self.drawing.prepare(drawn, stack, no_map)
        # By itself, a tile shows no whole person, and would get its own range of depths.
        whole = maps.scaled_size(shape, stack.native_size / math.sqrt(math.prod(shape)))
        steering = tuple(c for c in request.controls if c.is_on and is_drawn)
        controls = tuple(
            replace(blank, image=make_map(image, control, whole, "crop"))
            if control.preprocess in MAP_MODELS
            else blank
            for blank, control in zip(inputs.controls, steering, strict=False)
        )
        fields: dict[str, Any] = vars(inputs) | {"controls": controls, "strength": request.strength}
        return TiledInputs(**fields, tiling=tiling, steering=steering)

    def workload(self, inputs: TiledInputs, stack: Stack) -> Workload:
        count = inputs.tiling.count if inputs.strength else 0
        return replace(self.drawing.workload(inputs, stack), tiles=count)

    def check_job(self, inputs: TiledInputs) -> None:
        if inputs.strength:
            self.drawing.check_job(inputs)

    def canvas_pixels(
        self, request: UpscaleRequest, size_of: Callable[[PictureSource], Size]
    ) -> int:
        return math.prod(_result_size(request, size_of(request.image)))

    def tile_count(
        self, request: UpscaleRequest, stack: Stack, size_of: Callable[[PictureSource], Size]
    ) -> int:
        return _tiling(request, stack, size_of(request.image)).count

    def finisher(self, request: UpscaleRequest, stack: Stack) -> Finisher:
        """The model got the picture's own values, so its profile holds for the result too."""

        def finish(joined: Image.Image) -> Image.Image:
            picture = read_picture(request.image)
            if picture.alpha:
                joined.putalpha(picture.alpha.resize(joined.size, Image.Resampling.LANCZOS))
            joined.info = {"icc_profile": picture.icc_profile} if picture.icc_profile else {}
            return joined

        return finish


def tile_inputs(inputs: TiledInputs, number: int, tile: Image.Image) -> DrawInputs:
    """``tile`` is that part of the enlarged picture."""
    tiling, controls = inputs.tiling, []
    for control, steering in zip(inputs.controls, inputs.steering, strict=True):
        if steering.preprocess in MAP_MODELS:
            across, down = (a / b for a, b in zip(control.image.size, tiling.size, strict=True))
            left, top, right, bottom = tiling.boxes[number]
            x_end, y_end = map(min, (right * across, bottom * down), control.image.size)
            box = left * across, top * down, x_end, y_end
            made = control.image.resize(tile.size, Image.Resampling.BICUBIC, box)
        else:
            thresholds = steering.canny_low, steering.canny_high
            made = maps.simple_map(tile, steering.preprocess or "none", thresholds)
        controls.append(replace(control, image=tiles.extended(made, inputs.size)))
    return replace(inputs, init_image=tiles.extended(tile, inputs.size), controls=tuple(controls))


def _as_drawing(request: UpscaleRequest, size: Size | None) -> DrawRequest:
    controls = (
        Control(**vars(replace(control, preprocess=_map_of(control))), image=_BLANK)
        for control in request.controls
    )
    return DrawRequest(
        **{name: getattr(request, name) for name in _SHARED},
        size=size,
        controls=tuple(controls),
        init_image=_BLANK,
        strength=max(0.01, _strength(request)),
    )


def _strength(request: UpscaleRequest) -> float:
    entry = catalog.find(request.model or "")
    return given_or(request.strength, _DEMO_STRENGTH if entry and entry.demo else _USUAL_STRENGTH)


def _map_of(control: Steering) -> Any:
    """A ControlNet of the user's own is taken for a tile net."""
    entry = catalog.find(control.controlnet or "")
    usual = entry.usual_map if entry and "tile" not in entry.controls else "tile"
    return control.preprocess or usual


def _own_prompt(request: UpscaleRequest) -> str:
    return own_prompt(request.image) if isinstance(request.image, Path) else ""


def _result_size(request: UpscaleRequest, shape: Size) -> Size:
    size = maps.scaled_size(shape, request.scale)
    if max(size) > LONGEST_SIDE:
        most = math.floor(100 * LONGEST_SIDE / max(shape)) / 100
        remedy = f"Use a scale of {most:g} or less" if most >= 1 else "Reduce it first"
        raise BadInput(
            f"{_name(request)} would get a side of {max(size):,} pixels, over the limit of "
            f"{LONGEST_SIDE:,}. {remedy}."
        )
    return size


def _tiling(request: UpscaleRequest, stack: Stack, shape: Size) -> Tiling:
    size = _result_size(request, shape)
    if request.strength == 0:
        return Tiling(size, size, 0)
    if request.size:
        tiling = Tiling.of_tiles(size, request.size, stack.size_multiple)
    else:
        tiling = Tiling.for_model(size, stack.native_size, stack.size_multiple)
    if tiling.count > MOST_TILES:
        raise BadInput(
            f"{_name(request)} would take {tiling.count:,} tiles of {tiling.tile[0]}x"
            f"{tiling.tile[1]}, over the limit of {MOST_TILES:,}. Use a larger size for them, a "
            "smaller scale, or a strength of 0."
        )
    return tiling


def _name(request: UpscaleRequest) -> str:
    return repr(request.image.name) if isinstance(request.image, Path) else "The picture"
