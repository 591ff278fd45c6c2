"""Editing with FLUX.1 Kontext."""

from collections.abc import Iterator

from PIL import Image

from shardstudio.checkpoints import Stack
from shardstudio.errors import BadInput
from shardstudio.imaging.control.maps import fitted_region, side_by_side, size_like
from shardstudio.pipelines.editing import Editing
from shardstudio.requests.tasks import EditRequest


class Kontext(Editing):
    kinds = ("flux-kontext",)
    worker = "shardstudio.runtime.pipelines.kontext"

    def notices(self, request: EditRequest, stack: Stack) -> Iterator[str]:
        if len(request.images) > 1:
            yield (
                f"Kontext takes one picture, so it is shown the {len(request.images)} side by "
                "side. The instruction can call them left and right."
            )

    def references(
        self, pictures: list[Image.Image], side: int, multiple: int
    ) -> list[Image.Image]:
        if not pictures:
            raise BadInput(
                "The picture is missing. Add the picture to edit, or choose klein, which also "
                "draws from text alone."
            )
        joined = pictures[0] if len(pictures) == 1 else side_by_side(pictures, side)
        return [fitted_region(joined, size_like(joined.size, side, multiple), "crop")]
