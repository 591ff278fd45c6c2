"""Requests, as they are typed. Each option is declared here, and nowhere else.

A field left as ``None`` takes the model's recommended value.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from shardstudio.errors import BadInput
from shardstudio.requests.options import (
    CONFIG,
    Model,
    Number,
    Options,
    PictureSource,
    Shown,
    Switch,
    Text,
    Whole,
)
from shardstudio.requests.samplers import USUAL_CLIP_SKIP, SamplerName, by_any_name
from shardstudio.units import parse_size

SIDES = ("left", "top", "right", "bottom")
MAX_SEED = 2**53 - 1  # the largest that survives a browser
NO_CONTROLNET = "none"
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf")

Values = Mapping[str, Any]  # of a request's fields, before they are checked
Example = Callable[[str], PictureSource]  # from the name of a file in assets/examples
Lookup = Callable[[str | None, str | None], str]  # from a name and a kind, to a model
MapName = Literal["none", "canny", "depth", "gray", "blur", "soft-edge", "line-art", "pose", "tile"]
_Side = Annotated[Whole, Field(ge=16, le=16384)]
_Margin = Annotated[Whole, Field(ge=0, le=8192)]
NegativePrompt = Annotated[
    Text, Field(description="what not to draw, at a guidance above 1; not for FLUX.1 or klein")
]
Sampler = Annotated[
    SamplerName,
    Shown(spelling=by_any_name),
    Field(description='the sampler, also as Forge spells it: "DPM++ 2M Karras"; SDXL only'),
]
Emphasis = Annotated[
    Switch, Field(description="read (word:1.3), (word), [word] and BREAK; SDXL only")
]
ClipSkip = Annotated[
    Whole,
    Field(ge=1, le=12, description="CLIP's layer, from the last; 1 acts as 2; SDXL only"),
]


@dataclass(frozen=True, config=CONFIG)
class Lora(Options):
    label: ClassVar[str] = "LoRA "
    source: Annotated[str, Model("lora"), Field(description="its file or Hub id")]
    weight: Annotated[Number, Field(ge=-4, le=4, description="how strongly it acts")] = 1.0

    def __post_init__(self) -> None:
        if not self.source:
            raise BadInput("A LoRA has no file. Give it as FILE or FILE:WEIGHT.")

    @classmethod
    def parse(cls, text: str) -> Self:
        """FILE or FILE:WEIGHT. A file's own name may have colons."""
        source, colon, weight = text.rpartition(":")
        if not colon or Path(text).suffix.lower() in WEIGHT_SUFFIXES:
            return cls(text)
        try:
            return cls(source, float(weight))
        except ValueError:
            raise BadInput(f"The LoRA weight '{weight}' is not a number. Write FILE:0.8.") from None


def _loras(value: Any) -> Any:
    """The API maps names to weights, and the command line lists texts."""
    if isinstance(value, Mapping):
        return [Lora(name, weight) for name, weight in value.items()]
    if isinstance(value, list | tuple):
        return [Lora.parse(item) if isinstance(item, str) else item for item in value]
    return value


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Request(Options):
    """A task, for whichever family of models. Its subclasses add their own options."""

    kind: ClassVar[str]  # the name of its subcommand, and of its pipeline in a PNG
    summary: ClassVar[str]
    endpoint: ClassVar[str]
    is_tiled: ClassVar[bool] = False  # so its work grows with its picture's size

    prompts: Annotated[
        tuple[Text, ...],
        Shown("prompt", expected="a list of at least one prompt"),
        Field(min_length=1, description="what to draw"),
    ] = ("",)
    model: Annotated[
        str | None, Model(), Field(description="a catalog name, a Hub id or a path")
    ] = None
    base: Annotated[
        str | None, Model(), Field(description="supplies what a single-file model lacks")
    ] = None
    vae: Annotated[
        str | None, Model("vae"), Field(description="a VAE to use in place of the model's own")
    ] = None
    loras: Annotated[
        tuple[Lora, ...],
        BeforeValidator(_loras),
        Shown(
            "lora",
            "FILE[:WEIGHT]",
            'a map of names to weights, as {"style.safetensors": 0.8}',
            as_text=True,
        ),
        Field(description="a LoRA to apply; give it again for another"),
    ] = ()
    size: Annotated[
        tuple[_Side, _Side] | None,
        BeforeValidator(_size),
        Shown(None, "WxH", "WIDTHxHEIGHT", parts=("width", "height"), as_text=True),
        Field(description="at which the model works; by default it follows the picture's shape"),
    ] = None
    steps: Annotated[
        Whole | None, Field(ge=1, le=1000, description="denoising steps; more take longer")
    ] = None
    # From 66, Flux overflows float16.
    guidance: Annotated[
        Number | None,
        Field(ge=0, le=50, description="how closely to follow the prompt; as CFG, 1 is off"),
    ] = None
    seed: Annotated[
        Whole | None,
        Field(ge=0, le=MAX_SEED, description="of the first picture; random if left out"),
    ] = None
    count: Annotated[Whole, Field(ge=1, le=10_000, description="pictures for each prompt")] = 1
    text_encoder: Annotated[
        str | None,
        Model("text_encoder"),
        Field(description="CLIP-L, or the model's Qwen encoder, in place of the model's own"),
    ] = None
    text_encoder_2: Annotated[
        str | None,
        Model("text_encoder_2"),
        Field(description="Flux's T5, or SDXL's CLIP-G, in place of the model's own"),
    ] = None
    model_variant: Annotated[
        Text | None,
        Shown("variant", "NAME"),
        Field(
            description="what a single file is, where its shapes do not tell: dev or kontext; "
            "distilled, base or kv; turbo, raw or base; plain, edit-2509 or edit-2511"
        ),
    ] = None

    @property
    def pictures(self) -> int:
        return len(self.prompts) * self.count

    @property
    def texts(self) -> tuple[str, ...]:
        """All that the text encoders may be given."""
        return *self.prompts, getattr(self, "negative_prompt", "")

    @property
    def controlnets(self) -> tuple[str, ...]:
        """Those that it needs loaded, once its models have been looked up."""
        return ()

    @property
    def photo(self) -> PictureSource | None:
        """The picture that it changes, whose author, copyright and resolution a result keeps."""
        return None

    def with_models(self, lookup: Lookup) -> Self:
        """With each name replaced by the model that it stands for."""

        def given(name: str | None, kind: str | None) -> str | None:
            return lookup(name, kind) if name else None

        return replace(
            self,
            model=lookup(self.model, None),
            base=given(self.base, None),
            vae=given(self.vae, "vae"),
            text_encoder=given(self.text_encoder, "text_encoder"),
            text_encoder_2=given(self.text_encoder_2, "text_encoder_2"),
            loras=tuple(replace(lora, source=lookup(lora.source, "lora")) for lora in self.loras),
        )

    @classmethod
    def with_examples(cls, values: Values, example: Example) -> Values:
        """Fills in the pictures that these values lack, for the demo and for plans."""
        required = (o for o in cls.options().values() if o.is_picture and o.field.is_required())
        return {option.name: example("scene.png") for option in required} | dict(values)


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Steering(Options):
    """A control, without its picture."""

    label: ClassVar[str] = "control "
    controlnet: Annotated[
        str | None, Model("controlnet"), Field(description="the ControlNet, or none for no control")
    ] = None
    preprocess: Annotated[
        MapName | None,
        Field(description="the map to make of the picture; none if it is a map already"),
    ] = None
    scale: Annotated[
        Number | None,
        Shown("control_scale"),
        Field(ge=0, le=2, description="how strongly it steers; 0 switches it off"),
    ] = None
    start: Annotated[
        Number,
        Shown("control_start"),
        Field(ge=0, le=1, description="the share of the steps after which it starts to steer"),
    ] = 0.0
    end: Annotated[
        Number | None,
        Shown("control_end"),
        Field(ge=0, le=1, description="the share of the steps after which it stops"),
    ] = None
    mode: Annotated[
        Whole | None,
        Shown("control_mode"),
        Field(ge=0, le=99, description="the kind of map, for a Union ControlNet with modes"),
    ] = None
    canny_low: Annotated[
        Whole, Field(ge=0, le=1000, description="edges weaker than this are dropped")
    ] = 100
    canny_high: Annotated[
        Whole, Field(ge=0, le=1000, description="edges stronger than this are always kept")
    ] = 200

    def __post_init__(self) -> None:
        if self.end is not None and self.start >= self.end:
            raise BadInput(f"A control's start ({self.start}) must be below its end ({self.end}).")
        if self.canny_low > self.canny_high:
            raise BadInput(
                f"Canny low ({self.canny_low}) must not be above canny high ({self.canny_high})."
            )

    @property
    def is_on(self) -> bool:
        return self.scale != 0


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class _ControlPicture(Options):
    image: Annotated[PictureSource, Field(description="the picture that should steer the model")]


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Control(Steering, _ControlPicture):
    """In this order of its bases, the picture is its first option."""


_Steering = TypeVar("_Steering", bound=Steering)


def nets_of(controls: Sequence[Steering]) -> tuple[str, ...]:
    nets = (control.controlnet for control in controls if control.is_on)
    return tuple(dict.fromkeys(filter(None, nets)))


def with_nets(controls: Sequence[_Steering], lookup: Lookup) -> tuple[_Steering, ...]:
    """A second control that names no ControlNet shares the first one's."""
    return tuple(
        replace(c, controlnet=lookup(c.controlnet or controls[0].controlnet, "controlnet"))
        for c in controls
    )


def is_no_controlnet(name: object) -> bool:
    return isinstance(name, str) and name.lower() == NO_CONTROLNET


def wanted_controls(controls: Any) -> Any:
    def is_wanted(control: Any) -> bool:
        fields = vars(control) if isinstance(control, Steering) else control
        if not isinstance(fields, Mapping):
            return True  # the field says what is wrong with it
        is_empty = fields.get("scale") == 0 and fields.get("image") is None
        return not is_no_controlnet(fields.get("controlnet")) and not is_empty

    return list(filter(is_wanted, controls)) if isinstance(controls, list | tuple) else controls


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class DrawRequest(Request):
    kind = "flux"  # in stored jobs and PNGs, whichever family draws
    summary = "Draw from text or from a picture, with up to two controls."
    endpoint = "flux_controlnet"

    controls: Annotated[
        tuple[Control, ...],
        Field(max_length=2, description="controls (give a flag twice for two controls)"),
        BeforeValidator(wanted_controls),
    ] = ()
    init_image: Annotated[
        PictureSource | None, Field(description="a picture to start from, in place of noise")
    ] = None
    strength: Annotated[
        Number | None, Field(ge=0.01, le=1, description="how much of the init image to redraw")
    ] = None
    fit: Annotated[
        Literal["crop", "pad"], Field(description="what to do with a picture of another shape")
    ] = "crop"
    negative_prompt: NegativePrompt = ""
    sampler: Sampler = "default"
    emphasis: Emphasis = True
    clip_skip: ClipSkip = USUAL_CLIP_SKIP

    def __post_init__(self) -> None:
        if self.strength is not None and self.init_image is None:
            raise BadInput(
                "Strength is how much of an init image to redraw, and there is none. Add the "
                "picture to start from, or leave strength out."
            )

    @property
    def photo(self) -> PictureSource | None:
        return self.init_image

    @property
    def controlnets(self) -> tuple[str, ...]:
        return nets_of(self.controls)

    def with_models(self, lookup: Lookup) -> Self:
        return replace(super().with_models(lookup), controls=with_nets(self.controls, lookup))

    @classmethod
    def with_examples(cls, values: Values, example: Example) -> Values:
        picture = example("shapes.png")
        controls = [{"image": picture, **control} for control in values.get("controls", ())]
        start = {} if values.get("strength") is None else {"init_image": picture}
        return {**start, **values, "controls": controls}


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class InpaintRequest(Request):
    kind = "inpaint"
    summary = "Repaint where the mask is white, with SDXL, FLUX.1, Qwen-Image or Z-Image."
    endpoint = "sdxl_inpaint"

    image: Annotated[PictureSource, Field(description="the picture to repaint")]
    mask: Annotated[
        PictureSource | None, Field(description="what is white or painted in it is repainted")
    ] = None
    negative_prompt: NegativePrompt = ""
    strength: Annotated[
        Number | None, Field(ge=0.01, le=1, description="how much of what is there to redraw")
    ] = None
    sampler: Sampler = "default"
    invert: Annotated[Switch, Field(description="repaint all but the mask")] = False
    grow: Annotated[
        Whole,
        Shown(metavar="PX"),
        Field(ge=0, le=1024, description="widen the mask by so many pixels"),
    ] = 0
    feather: Annotated[
        Whole,
        Shown(metavar="PX"),
        Field(ge=0, le=1024, description="fade the result out over so many pixels"),
    ] = 0
    whole: Annotated[
        Switch, Field(description="work on the whole picture, not on the masked region")
    ] = False
    context: Annotated[
        Number,
        Field(ge=0, le=4, description="what the model sees round the mask, as a share of its size"),
    ] = 0.25
    outpaint: Annotated[
        tuple[_Margin, _Margin, _Margin, _Margin],
        Shown(None, "PX", "four numbers of pixels: left, top, right and bottom", parts=SIDES),
        Field(description="extend the picture by so many pixels"),
    ] = (0, 0, 0, 0)
    emphasis: Emphasis = True
    remove: Annotated[
        Switch, Field(description="first fill the area from its surroundings, to remove an object")
    ] = False
    match_colours: Annotated[
        Switch, Field(description="match the result's colours to the picture's at the seam")
    ] = False
    clip_skip: ClipSkip = USUAL_CLIP_SKIP

    def __post_init__(self) -> None:
        if self.mask is None and not any(self.outpaint):
            raise BadInput("The mask is missing. Paint or give the area to repaint, or outpaint.")

    @property
    def photo(self) -> PictureSource:
        return self.image

    @classmethod
    def with_examples(cls, values: Values, example: Example) -> Values:
        mask = {} if any(values.get("outpaint", ())) else {"mask": example("scene-mask.png")}
        return {"image": example("scene.png"), **mask, **values}


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class EditRequest(Request):
    kind = "edit"
    summary = "Change one to three pictures as an instruction says, with klein, Kontext or Qwen."
    endpoint = "edit"

    images: Annotated[
        tuple[PictureSource, ...],
        Shown("image"),
        Field(max_length=3, description="a picture to edit or to refer to; up to three"),
    ] = ()
    negative_prompt: NegativePrompt = ""

    @property
    def photo(self) -> PictureSource | None:
        return next(iter(self.images), None)
