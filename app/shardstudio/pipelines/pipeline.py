"""A task for one family of models, without torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from PIL import Image

from shardstudio.checkpoints import Stack, catalog
from shardstudio.imaging.control.maps import Size
from shardstudio.imaging.io.reading import Picture
from shardstudio.planning import Workload
from shardstudio.requests.options import PictureSource
from shardstudio.requests.prepared import Prepared
from shardstudio.requests.samplers import USUAL_CLIP_SKIP
from shardstudio.requests.tasks import Example, Request, Steering, Values

R = TypeVar("R", bound=Request)
P = TypeVar("P", bound=Prepared)
_Value = TypeVar("_Value")
# Its last argument is how to fit the picture.
MakeMap = Callable[[Picture | PictureSource, Steering, Size, str], Image.Image]
_FAR_BEYOND = 3  # times the pixels that a model is made for
# Each with its value in a pipeline that does not use it.
SAMPLING_OPTIONS: dict[str, Any] = {
    "negative_prompt": "",
    "sampler": "default",
    "emphasis": False,
    "clip_skip": USUAL_CLIP_SKIP,
}
SEEN_ON_WHITE = "This model sees a transparent picture on white, and its result is opaque."
UPSCALE = "Upscale (`generate upscale`)"  # as a message points to it
Finisher = Callable[[Image.Image], Image.Image]


class Pipeline(ABC, Generic[R, P]):
    """A request passes through ``complete``, ``prepare`` and ``workload``, in that order."""

    request_type: type[R]
    kinds: tuple[str, ...]  # of model that it takes, all of one family
    # Its half that needs torch, as module:function. That gives a runtime.pipelines.Call.
    call: str
    is_default = False  # of its task
    command: str | None = None  # a word for its task, with one of its own models as the default
    unused_options: tuple[str, ...] = ()  # of its task; the page hides them
    # A pattern for what gives its family away in another tool's picture. See Foreign.marks.
    foreign_mark = "(?!)"

    @property
    def options(self) -> set[str]:
        """Those of its task that it uses."""
        return self.request_type.options().keys() - set(self.unused_options)

    def title(self, stack: Stack) -> str:
        """Of the model, in its tab's title."""
        return stack.family.title

    def typical(self, values: Values, example: Example) -> Values:
        """With the optional pictures that the demo and a plan assume when none is given."""
        return values

    def notices(self, request: R, stack: Stack) -> Iterable[str]:
        """What the user should know about how the request is taken."""
        title = stack.family.title
        unused = {name: getattr(request, name) for name in self.unused_options}
        if unused.get("negative_prompt"):
            yield f"{title} takes no negative prompt, so it is left out."
        if unused.get("sampler") not in (None, "default", "euler"):
            yield f"{title} uses its own Euler sampler, not {unused['sampler']}."
        if unused.get("clip_skip", 0) > USUAL_CLIP_SKIP:
            yield f"{title} has no clip skip, so it is left out."
        if (
            request.size
            and math.prod(request.size) > _FAR_BEYOND * (side := stack.native_size) ** 2
        ):
            yield (
                f"The size is far beyond the {side}x{side} that this model is made for, so things "
                f"may repeat. Draw at that size, and then use {UPSCALE}."
            )

    def advice(self, request: R, stack: Stack) -> catalog.Entry:
        """The catalog entry whose recommended values suit the request's model."""
        return catalog.recommended(request.model or "", stack.kind)

    def complete(self, request: R, stack: Stack) -> R:
        """With recommended values for those left open. A PNG records this request."""
        advice = self.advice(request, stack)
        return replace(
            request,
            steps=given_or(request.steps, advice.steps),
            guidance=given_or(request.guidance, advice.guidance),
            **{name: off for name, off in SAMPLING_OPTIONS.items() if name in self.unused_options},
        )

    @abstractmethod
    def prepare(self, request: R, stack: Stack, make_map: MakeMap) -> P:
        """Reads a completed request's pictures, and brings them to the model's size."""

    def workload(self, inputs: P, stack: Stack) -> Workload:
        """What decides its memory and time. The engine adds the LoRAs."""
        return Workload(*inputs.size, inputs.steps, controls=0, guided=False)

    def check_job(self, inputs: P) -> None:
        """Raises BadInput for what can be planned, but not drawn."""

    def canvas_pixels(self, request: R, size_of: Callable[[PictureSource], Size]) -> int:
        """How many the finisher holds. It decides whether a helper process does that work."""
        return 0

    def tile_count(self, request: R, stack: Stack, size_of: Callable[[PictureSource], Size]) -> int:
        """From its pictures' headers. Raises BadInput past a limit."""
        return 1

    def finisher(self, request: R, stack: Stack) -> Finisher:
        """From the model's picture to the user's. It may hold a large photo, so it is made late."""
        return lambda drawn: drawn

    def basics(self, request: R, size: Size) -> dict[str, Any]:
        """The fields of ``Prepared`` itself."""
        names = self.options & {"steps", "guidance", "loras", *SAMPLING_OPTIONS}
        shared = {name: getattr(request, name) for name in names}
        return {"call": self.call, "size": size, **shared}


def given_or(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


def no_map(
    picture: Picture | PictureSource, control: Steering, size: Size, fit: str
) -> Image.Image:
    """Where only a map's size matters."""
    return Image.new("RGB", size)
