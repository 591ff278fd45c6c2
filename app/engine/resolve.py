"""Completes a request: recommended values, limits, and inputs at the model's size."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from app import catalog
from app.checkpoints import Selection, Stack, describe
from app.checkpoints.kinds import lora_shapes
from app.checkpoints.library import Library
from app.checkpoints.lora_sizes import lora_sizes
from app.engine.control_maps import ControlMaps
from app.errors import BadInput
from app.imaging import inpainting
from app.imaging.control import Size, size_like
from app.imaging.reading import read_picture
from app.planning import Workload
from app.protocol import Update
from app.requests import MAX_SEED, Control, FluxRequest, InpaintRequest, Request
from app.settings import Settings

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Resolved:
    """A request with nothing left open."""

    request: Request  # as the user's pictures are
    inputs: Request  # as the model gets them
    selection: Selection
    work: Workload
    stack: Stack

    def finisher(self) -> Callable[[Image.Image], Image.Image]:
        """From the model's picture to the user's. It may hold a large photo, so it is made late."""
        if not isinstance(self.request, InpaintRequest):
            return lambda drawn: drawn
        return inpainting.canvas(
            self.request, self.stack.native_size, self.stack.size_multiple
        ).merged


def _or(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


class Resolver:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.library = Library(settings)
        self.control_maps = ControlMaps(settings)

    def reference(self, name: str | None, kind: str, owner: bool) -> str:
        """A visitor's text is only looked up in a list; it never reaches the disk or the Hub."""
        kind = "sdxl" if kind == "inpaint" else kind
        listed = self.library.of_kind(kind, owner=owner)
        if not name:
            default = catalog.default(kind, demo=self.settings.demo).name
            names = [choice.name for choice in listed]
            name = default if owner or default in names or not names else names[0]
        if owner:
            return self.library.reference(name)
        if choice := next((choice for choice in listed if choice.name == name), None):
            return choice.reference
        offered = ", ".join(choice.name for choice in listed) or "none"
        raise BadInput(f"That {kind} model is not offered here. On offer: {offered}.")

    def selection(
        self,
        kind: str,
        model: str | None,
        controlnets: list[str | None],
        vae: str | None = None,
        base: str | None = None,
        owner: bool = True,
    ) -> Selection:
        nets = dict.fromkeys(self.reference(name, "controlnet", owner) for name in controlnets)
        return Selection(
            self.reference(model, kind, owner),
            tuple(nets),
            self.reference(vae, "vae", owner) if vae else None,
            self.reference(base, kind, owner) if base else None,
            ("sdxl" if kind == "inpaint" else kind,),
        )

    def resolve(self, request: Request, owner: bool, update: Callable[[Update], None]) -> Resolved:
        self._check_limits(request)
        controls = request.controls if isinstance(request, FluxRequest) else ()
        # A second control that names no ControlNet shares the first one's.
        nets = [control.controlnet or controls[0].controlnet for control in controls]
        selection = self.selection(
            request.kind, request.model, nets, request.vae, request.base, owner
        )
        stack = describe(selection)
        advice = recommended(selection, stack)
        request = replace(
            request,
            model=selection.model,
            vae=selection.vae,
            base=selection.base,
            loras=tuple(
                replace(lora, source=self._lora_path(lora.source, owner)) for lora in request.loras
            ),
            steps=_or(request.steps, advice.steps),
            guidance=_or(request.guidance, advice.guidance),
            seed=_or(request.seed, secrets.randbelow(2**32)),
        )
        if (request.seed or 0) + request.count - 1 > MAX_SEED:
            raise BadInput(f"seed plus count goes past {MAX_SEED}. Use a smaller seed.")
        if request.size:
            self.check_size(request.size, stack)
        inputs: Request
        if isinstance(request, FluxRequest):
            request, inputs = self._flux(request, selection, stack, update)
        else:
            assert isinstance(request, InpaintRequest)
            request = replace(request, strength=_or(request.strength, advice.strength))
            canvas = inpainting.canvas(request, stack.native_size, stack.size_multiple)
            image, mask = canvas.model_inputs()
            inputs = replace(request, image=image, mask=mask, size=canvas.size)
        assert inputs.size is not None
        self.check_size(inputs.size, stack)
        work = workload(
            inputs.size,
            int((request.steps or 1) * getattr(request, "strength", 1)),
            [lora.source for lora in request.loras],
            controls=len(controls),
            guided=(request.guidance or 0) > 1,
        )
        return Resolved(request, inputs, selection, work, stack)

    def check_size(self, size: Size, stack: Stack) -> None:
        (width, height), multiple = size, stack.size_multiple
        if min(size) < 16:
            raise BadInput(f"size {width}x{height} is too small. Each side needs 16 pixels.")
        if width * height > (most := self.settings.limits.max_pixels):
            raise BadInput(
                f"size {width}x{height} is over the limit of {most:,} pixels. Use a smaller size, "
                "or raise --max-pixels."
            )
        if width % multiple or height % multiple:
            near = "x".join(str(max(1, round(side / multiple)) * multiple) for side in size)
            raise BadInput(
                f"size {width}x{height}: each side must be a multiple of {multiple}. Try {near}."
            )

    def _lora_path(self, name: str, owner: bool) -> str:
        return str(Path(self.reference(name, "lora", owner)).expanduser().absolute())

    def _check_limits(self, request: Request) -> None:
        limits = self.settings.limits
        longest = max(map(len, (*request.prompts, getattr(request, "negative_prompt", ""))))
        for what, value, most, flag in (
            ("steps", request.steps or 0, limits.max_steps, "steps"),
            ("count (times the prompts)", request.pictures, limits.max_count, "count"),
            ("prompt length", longest, limits.max_prompt, "prompt"),
            ("the number of LoRAs", len(request.loras), 8, ""),
        ):
            if value > most:
                remedy = f", or raise --max-{flag}" if flag else ""
                raise BadInput(f"{what} is {value}, over the limit of {most}. Use less{remedy}.")

    def _flux(
        self,
        request: FluxRequest,
        selection: Selection,
        stack: Stack,
        update: Callable[[Update], None],
    ) -> tuple[FluxRequest, FluxRequest]:
        size, controls, mapped = request.size, [], []
        for index, control in enumerate(request.controls):
            net = min(index, len(selection.controlnets) - 1)
            modes = stack.networks[stack.controlnets[net]].config.get("num_mode")
            controls.append(_completed(control, selection.controlnets[net], modes))
            picture = read_picture(control.image)
            size = size or size_like(picture.rgb.size, stack.native_size, stack.size_multiple)
            image = self.control_maps.make(picture, controls[-1], size, request.fit, update)
            mapped.append(replace(controls[-1], image=image))
        request = replace(request, size=size, controls=tuple(controls))
        return request, replace(request, controls=tuple(mapped))


def recommended(selection: Selection, stack: Stack) -> catalog.Entry:
    entry = catalog.recommended(selection.model, stack.kind)
    if stack.denoiser == "transformer" and not entry.demo:
        if not stack.networks["transformer"].config.get("guidance_embeds"):
            return catalog.CATALOG["flux-schnell"]
        net = catalog.recommended(selection.controlnets[0], "controlnet")
        return replace(entry, steps=net.steps or entry.steps)
    return entry


def workload(size: Size, steps: int, loras: list[str], **options: Any) -> Workload:
    sizes = lora_sizes(lora_shapes(Path(source).expanduser()) for source in loras)
    return Workload(*size, steps, loras=sizes, **options)


def _completed(control: Control, net: str, mode_count: int | None) -> Control:
    entry = catalog.recommended(net, "controlnet")
    preprocess = control.preprocess or next(iter(entry.controls))
    scale, end = entry.control(preprocess)
    mode = None  # nets without a mode embedding ignore it
    if mode_count:
        modes = entry.modes or catalog.CATALOG["union-pro"].modes[:mode_count]
        mode = _or(control.mode, modes.index(preprocess) if preprocess in modes else None)
        if mode is None or mode >= (len(entry.modes) or mode_count):
            listed = ", ".join(f"{index} {name}" for index, name in enumerate(modes))
            raise BadInput(
                f"control mode is {'missing' if mode is None else mode}. This ControlNet needs one "
                f"of: {listed}."
            )
    end = _or(control.end, end if control.start < end else 1.0)
    return replace(
        control,
        controlnet=net,
        preprocess=preprocess,
        scale=_or(control.scale, scale),
        end=end,
        mode=mode,
    )
