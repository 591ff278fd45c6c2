"""What editing by instruction does in any family: size the result, and the pictures it sees."""

import math
from abc import abstractmethod
from dataclasses import replace

from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.imaging.control.maps import Size, fitted_region, size_like
from shardstudio.imaging.io.reading import Picture, read_picture
from shardstudio.models.qwen_text import has_vision
from shardstudio.pipelines.pipeline import SEEN_ON_WHITE, MakeMap, Pipeline
from shardstudio.planning import Workload
from shardstudio.requests.prepared import EditInputs
from shardstudio.requests.tasks import EditRequest, Example, Values

_SEEN_MULTIPLE = 32


class Editing(Pipeline[EditRequest, EditInputs]):
    request_type = EditRequest
    unused_options: tuple[str, ...] = ("negative_prompt",)
    keeps_alpha = False
    least_side = 0  # of a reference, if it is square

    def typical(self, values: Values, example: Example) -> Values:
        return {"images": [example("shapes.png")], **values}

    def prepare(self, request: EditRequest, stack: Stack, make_map: MakeMap) -> EditInputs:
        read = [read_picture(image) for image in request.images]
        pictures = [self._as_shown(picture) for picture in read]
        loses_alpha = not self.keeps_alpha and any(picture.is_transparent for picture in read)
        shape = pictures[0].size if pictures else (1, 1)
        size = request.size or self.automatic_size(shape, stack.native_size, stack.size_multiple)
        # A reference costs as much as a result of its size, so a small result gets small ones.
        side = stack.native_size
        if request.size:
            side = min(side, max(self.least_side, math.isqrt(size[0] * size[1])))
        references = tuple(self.references(pictures, side, stack.size_multiple))
        return EditInputs(
            **self.basics(request, size),
            references=references,
            reference_side=side,
            notices=(SEEN_ON_WHITE,) if loses_alpha else (),
        )

    def _as_shown(self, picture: Picture) -> Image.Image:
        return picture.in_srgb() if self.keeps_alpha else picture.flattened()

    def automatic_size(self, shape: Size, side: int, multiple: int) -> Size:
        """That of the first picture's reference, so that the result lines up with it."""
        return size_like(shape, side, multiple)

    @abstractmethod
    def references(
        self, pictures: list[Image.Image], side: int, multiple: int
    ) -> list[Image.Image]:
        """As the model sees them, each with about ``side`` squared pixels."""

    def workload(self, inputs: EditInputs, stack: Stack) -> Workload:
        sizes = tuple(reference.size for reference in inputs.references)
        return replace(super().workload(inputs, stack), references=sizes)


class SeenEditing(Editing):
    """For Qwen's pipelines, whose text encoder sees the pictures too."""

    least_side = 4 * _SEEN_MULTIPLE

    def complete(self, request: EditRequest, stack: Stack) -> EditRequest:
        if request.images and not has_vision(stack.configs["text_encoder"]):
            raise BadInput(
                "The text encoder must see the pictures, and this one has no vision tower: a GGUF "
                "file holds only the language model. Use its bf16, int8 or fp8 release."
            )
        return super().complete(request, stack)

    def automatic_size(self, shape: Size, side: int, multiple: int) -> Size:
        """The pipelines size a reference by its shape, so it gets a size that they leave alone."""
        size, settled = None, size_like(shape, side, _SEEN_MULTIPLE)
        while size != settled:
            size, settled = settled, size_by_area(settled, side)
        return settled

    def references(
        self, pictures: list[Image.Image], side: int, multiple: int
    ) -> list[Image.Image]:
        return [
            fitted_region(p, self.automatic_size(p.size, side, multiple), "crop") for p in pictures
        ]


def size_by_area(shape: Size, side: int) -> Size:
    """As Qwen's pipelines work it out, to the last rounding."""
    ratio = shape[0] / shape[1]
    width = math.sqrt(side * side * ratio)
    across, down = round(width / _SEEN_MULTIPLE), round(width / ratio / _SEEN_MULTIPLE)
    return across * _SEEN_MULTIPLE, down * _SEEN_MULTIPLE
