"""A pipeline from outside the package: SDXL image-to-image. This half has no torch."""

import dataclasses
from typing import Annotated

from PIL import Image
from pydantic import Field
from pydantic.dataclasses import dataclass

from shardstudio.imaging.control.maps import fitted_region, size_like
from shardstudio.imaging.io.reading import read_picture
from shardstudio.pipelines import Pipeline
from shardstudio.planning import Workload
from shardstudio.requests.options import CONFIG, Number, PictureSource
from shardstudio.requests.prepared import Prepared
from shardstudio.requests.tasks import Request


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class RestyleRequest(Request):
    kind = endpoint = "restyle"
    summary = "Redraw a picture with SDXL."

    image: Annotated[PictureSource, Field(description="the picture to redraw")]
    amount: Annotated[Number, Field(ge=0.5, le=1, description="how much to change")] = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestyleInputs(Prepared):
    image: Image.Image
    amount: float


class Restyle(Pipeline):
    request_type = RestyleRequest
    kinds = ("sdxl",)
    call = "tests.pipelines.outside.restyle_worker:call"

    def prepare(self, request, stack, make_map):
        picture = read_picture(request.image).flattened()
        size = request.size or size_like(picture.size, stack.native_size, stack.size_multiple)
        image = fitted_region(picture, size, "crop")
        return RestyleInputs(**self.basics(request, size), image=image, amount=request.amount)

    def workload(self, inputs, stack):
        steps = int(inputs.steps * inputs.amount)
        return Workload(*inputs.size, steps, controls=0, guided=inputs.guidance > 1, encodes=1)
