"""What editing by instruction does in any family: size the result, and the pictures it sees."""

import math
from abc import abstractmethod
from dataclasses import replace

from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.imaging.control.maps import Size, size_like
from shardstudio.imaging.io.reading import read_picture
from shardstudio.pipelines.pipeline import MakeMap, Pipeline
from shardstudio.planning import Workload
from shardstudio.requests.prepared import EditInputs
from shardstudio.requests.tasks import EditRequest, Example, Values


class Editing(Pipeline[EditRequest, EditInputs]):
    request_type = EditRequest

    def typical(self, values: Values, example: Example) -> Values:
        return {"images": [example("shapes.png")], **values}

    def prepare(self, request: EditRequest, stack: Stack, make_map: MakeMap) -> EditInputs:
        pictures = [read_picture(image).flattened() for image in request.images]
        shape = pictures[0].size if pictures else (1, 1)
        size = request.size or self.automatic_size(shape, stack.native_size, stack.size_multiple)
        # A reference costs as much as a result of its size, so a small result gets small ones.
        side = stack.native_size
        if request.size:
            side = min(side, math.isqrt(size[0] * size[1]))
        references = self.references(pictures, side, stack.size_multiple)
        return EditInputs(**self.basics(request, size), references=tuple(references))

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
