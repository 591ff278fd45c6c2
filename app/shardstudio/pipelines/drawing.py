"""What drawing does in any family: from text or from a picture, with up to two controls."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from shardstudio.checkpoints import Stack, catalog
from shardstudio.errors import BadInput
from shardstudio.families import Family
from shardstudio.imaging.control.maps import fitted_region, padded, size_like
from shardstudio.imaging.io.reading import read_picture
from shardstudio.pipelines.pipeline import SEEN_ON_WHITE, MakeMap, Pipeline, given_or
from shardstudio.planning import Workload
from shardstudio.requests.prepared import ControlMap, DrawInputs, EditInputs
from shardstudio.requests.tasks import Control, DrawRequest

USUAL_STRENGTH = 0.6  # diffusers' own default
# For a Union net that has no mode of that name. The first two are white lines on black.
_NEAREST_MODE = {"soft-edge": "canny", "line-art": "canny", "blur": "tile"}


class Drawing(Pipeline[DrawRequest, DrawInputs]):
    request_type = DrawRequest
    takes_second_control = True
    takes_control_range = True  # a control's start and end
    takes_init_with_control = True

    @abstractmethod
    def steps_run(self, steps: int, strength: float) -> int:
        """Of the steps of a picture that starts from an init image."""

    def notices(self, request: DrawRequest, stack: Stack) -> Iterator[str]:
        yield from super().notices(request, stack)
        has_range = any(c.is_on and (c.start, c.end or 1) != (0, 1) for c in request.controls)
        if has_range and not self.takes_control_range:
            yield (
                f"{stack.family.title}'s ControlNet steers every step, so its start and end are "
                "left out."
            )
        request = self.complete(request, stack)
        steps = self.steps_run(given_or(request.steps, 1), given_or(request.strength, 1.0))
        for control in request.controls:
            start, end = control.start, given_or(control.end, 1.0)
            # diffusers' rule: a step is steered only if all of it lies between the two.
            steers = any(start <= i / steps and (i + 1) / steps <= end for i in range(steps))
            if control.is_on and not steers:
                yield (
                    f"A control has no effect, as no step of {steps} lies wholly between its "
                    f"start ({start}) and end ({end}). Widen them, or add steps."
                )

    def complete(self, request: DrawRequest, stack: Stack) -> DrawRequest:
        self._check_controls(request, stack.family.title)
        loaded = dict(zip(request.controlnets, stack.controlnets, strict=True))
        controls = []
        for typed in request.controls:
            control = typed if self.takes_control_range else replace(typed, start=0.0, end=1.0)
            net = loaded.get(control.controlnet or "") if control.is_on else None
            modes = stack.family.mode_count(stack.networks[net].config) if net else None
            controls.append(_completed(control, stack.family, modes))
        strength = (
            None if request.init_image is None else given_or(request.strength, USUAL_STRENGTH)
        )
        return replace(
            super().complete(request, stack), controls=tuple(controls), strength=strength
        )

    def _check_controls(self, request: DrawRequest, title: str) -> None:
        count = sum(control.is_on for control in request.controls)
        if count > 1 and not self.takes_second_control:
            raise BadInput(f"{title} takes one control. Leave the second out.")
        if count and request.init_image is not None and not self.takes_init_with_control:
            raise BadInput(
                f"{title} takes an init image or a control, but not both. Leave one out."
            )

    def prepare(self, request: DrawRequest, stack: Stack, make_map: MakeMap) -> DrawInputs:
        start = request.init_image and read_picture(request.init_image, "init image")
        steering = [(c, read_picture(c.image)) for c in request.controls if c.is_on]
        # A control that is off still gives the shape, so that scales can be compared.
        first = start or (steering and steering[0][1])
        if not first and request.controls:
            first = read_picture(request.controls[0].image)
        shape = first.rgb.size if first else (1, 1)
        size = request.size or size_like(shape, stack.native_size, stack.size_multiple)
        controls = tuple(
            ControlMap(
                make_map(picture, control, size, request.fit),
                given_or(control.scale, 1.0),
                control.start,
                given_or(control.end, 1.0),
                control.mode,
            )
            for control, picture in steering
        )
        init_image = None
        if start:
            init_image = padded(fitted_region(start.flattened(), size, request.fit), size)
        return DrawInputs(
            **self.basics(request, size),
            controls=controls,
            init_image=init_image,
            strength=given_or(request.strength, 1.0),
            notices=(SEEN_ON_WHITE,) if start and start.is_transparent else (),
        )

    def workload(self, inputs: DrawInputs, stack: Stack) -> Workload:
        return replace(
            super().workload(inputs, stack),
            steps=self.steps_run(inputs.steps, inputs.strength),
            controls=len(inputs.controls),
            encodes=int(inputs.init_image is not None),
        )


class FromText(Pipeline[DrawRequest, EditInputs]):
    """For a model that draws from text alone. That is an edit without pictures."""

    PICTURE_OPTIONS = ("controls", "init_image", "strength", "fit")
    request_type = DrawRequest
    init_remedy = "Leave it out, or choose another model."

    def complete(self, request: DrawRequest, stack: Stack) -> DrawRequest:
        if request.init_image is not None:
            raise BadInput(f"{stack.family.title} takes no init image. {self.init_remedy}")
        return replace(super().complete(request, stack), controls=())  # all of them are off

    def prepare(self, request: DrawRequest, stack: Stack, make_map: MakeMap) -> EditInputs:
        size = request.size or size_like((1, 1), stack.native_size, stack.size_multiple)
        return EditInputs(**self.basics(request, size))


def steps_rounded_up(steps: int, strength: float) -> int:
    """Those that diffusers' flow pipelines run from an init image. SDXL's round down."""
    return steps - int(steps - steps * strength)


def _check_takes_tiles(net: str, family: Family) -> None:
    if (entry := catalog.find(net)) and "tile" not in entry.controls:
        own = (e for e in catalog.CATALOG.values() if e.family == family.name and not entry.demo)
        others = "".join(f"{e.name}, or " for e in own if "tile" in e.controls)
        raise BadInput(
            f"{entry.title} was not trained on tiles. Choose another map, or as the ControlNet "
            f"{others}a tile net of your own."
        )


def _completed(control: Control, family: Family, mode_count: int | None) -> Control:
    entry = catalog.recommended(control.controlnet or "", "controlnet", family.name)
    preprocess: str = control.preprocess or entry.usual_map
    if preprocess == "tile" and control.is_on:
        _check_takes_tiles(control.controlnet or "", family)
    scale, end = entry.control(preprocess)
    mode = None if control.is_on else control.mode  # nets without a mode embedding ignore it
    if mode_count:
        modes = family.control_modes[:mode_count]
        name = preprocess if preprocess in modes else _NEAREST_MODE.get(preprocess)
        # Another net than the catalog's may have been trained with more modes.
        known_count = len(modes) if catalog.find(control.controlnet or "") else mode_count
        mode = given_or(control.mode, modes.index(name) if name in modes else None)
        if mode is None or mode >= known_count:
            listed = ", ".join(f"{index} {name}" for index, name in enumerate(modes))
            raise BadInput(
                f"The control mode is {'missing' if mode is None else mode}. This ControlNet needs "
                f"one of: {listed}."
            )
    return replace(
        control,
        preprocess=preprocess,  # type: ignore[arg-type]
        scale=given_or(control.scale, scale),
        end=given_or(control.end, end if control.start < end else 1.0),
        mode=mode,
    )
