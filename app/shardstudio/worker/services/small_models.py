"""Models that are small enough to run on the CPU, and so take nothing from a plan."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from cachetools import LRUCache
from PIL import Image
from torch.nn.functional import interpolate

from shardstudio.checkpoints import Part
from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.checkpoints.hub import small_models
from shardstudio.checkpoints.hub.download import download
from shardstudio.checkpoints.hub.sources import incomplete
from shardstudio.events import Progress, meter
from shardstudio.imaging.masks import outlines
from shardstudio.protocol import KEPT_PICTURES, Click, Select
from shardstudio.worker.service import Channel, Service


class DepthMaps(Service):
    def start(self, channel: Channel) -> None:
        self._model, self._processor = load_small_model(
            self._setup.model,
            transformers.DepthAnythingForDepthEstimation,
            transformers.DPTImageProcessorPil,
            "depth",
            channel,
        )

    @torch.no_grad()
    def run(self, task: Image.Image, channel: Channel) -> Image.Image:
        """Near is white, as the depth ControlNets expect."""
        nearness = self._model(**self._processor(images=task, return_tensors="pt")).predicted_depth
        values = np.asarray(
            Image.fromarray(nearness[0].numpy()).resize(task.size, Image.Resampling.BICUBIC)
        )
        scaled = (values - values.min()) / (np.ptp(values) or 1)
        return Image.fromarray((255 * scaled).round().astype(np.uint8)).convert("RGB")


class Segmenter(Service):
    """Finds the object under a click."""

    def __init__(self, setup: Select) -> None:
        super().__init__(setup)
        self._embeddings: LRUCache[object, torch.Tensor] = LRUCache(KEPT_PICTURES)

    def start(self, channel: Channel) -> None:
        self._model, self._processor = load_small_model(
            self._setup.model,
            transformers.SamModel,
            transformers.SamImageProcessorPil,  # the other one needs torchvision
            "select",
            channel,
        )
        self._side: int = self._model.config.vision_config.image_size

    @torch.no_grad()
    def run(self, task: Click, channel: Channel) -> list[outlines.Outline]:
        # The model sees the picture in the top left corner of a square.
        size = task.full_size
        width, height = seen = outlines.size_with_side(size, self._side)

        def placed(*shares: float) -> torch.Tensor:
            """Pairs of x and y, in the model's pixels, which it counts from their centres."""
            return torch.tensor(shares) * torch.tensor(seen * (len(shares) // 2)) - 0.5

        def judged(logits: torch.Tensor, score: torch.Tensor) -> outlines.Guess | None:
            square = interpolate(logits[None, None], (self._side, self._side), mode="bilinear")
            values = square[0, 0, :height, :width].numpy()
            return outlines.guess(values, float(score), task.point, size)

        point = placed(task.point[0] / size[0], task.point[1] / size[1])
        ask = functools.partial(
            self._model,
            image_embeddings=self._embedding(task.picture, seen, channel),
            input_points=point[None, None, None],
        )
        found, guesses = ask(), []
        for logits, score in zip(found.pred_masks[0, 0], found.iou_scores[0, 0], strict=True):
            if not (guess := judged(logits, score)):
                continue
            if not guess.is_sure:  # it is ragged, and the model mends it once it has its box
                again = ask(
                    input_boxes=placed(*guess.box)[None, None],
                    input_masks=logits[None, None],
                    multimask_output=False,
                )
                mended = judged(again.pred_masks[0, 0, 0], score)
                guess = replace(guess, mask=(mended or guess).mask)
            guesses.append(guess)
        return outlines.candidates(guesses, size)

    def _embedding(
        self, picture: Image.Image, seen: tuple[int, int], channel: Channel
    ) -> torch.Tensor:
        """Nearly all of the work, and the same for every click on a picture."""
        key = hashlib.sha256(picture.tobytes()).digest(), picture.size, seen
        if key not in self._embeddings:
            channel.send(Progress("Looking at the picture"))
            inputs = self._processor(
                images=picture.resize(seen, Image.Resampling.BILINEAR),
                do_resize=False,  # it would leave a thin strip no rows at all
                pad_size={"height": self._side, "width": self._side},
                return_tensors="pt",
            )
            self._embeddings[key] = self._model.get_image_embeddings(inputs["pixel_values"])
        return self._embeddings[key]


def load_small_model(
    reference: str,
    model_class: Any,
    processor_class: Any,
    kind: str,
    channel: Channel,
    more_options: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: {},
) -> tuple[Any, Any]:
    """The model and its image processor. ``kind`` is the catalog's."""
    source = small_models.checked_source(reference, kind)
    part = Part("", source=source, files=small_models.FILES)
    download([part], meter(channel.send, "Downloading"))
    channel.send(Progress(f"Loading {small_models.TITLES[kind]}"))
    weights = source.path(small_models.WEIGHTS)
    read_shapes(weights, source.name)
    transformers.logging.disable_progress_bar()
    processor = processor_class.from_dict(source.read_json(small_models.PROCESSOR))
    model, found = model_class.from_pretrained(
        weights.parent,
        use_safetensors=True,
        use_kernels=False,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **more_options(source.read_json(small_models.CONFIG)),
    )
    # transformers would go on with random values in their place.
    if lacking := [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]:
        raise incomplete(source.name, f"the weight {min(lacking)} is missing or of another shape")
    return model, processor
