"""Finds the object under a click. It runs on the CPU, and so takes nothing from a plan."""

import functools
import hashlib
from dataclasses import replace

import torch
import transformers
from cachetools import LRUCache
from PIL import Image
from torch.nn.functional import interpolate

from shardstudio.events import Progress
from shardstudio.imaging.masks import outlines
from shardstudio.protocol import KEPT_PICTURES, Click, Select
from shardstudio.worker.service import Channel, Service
from shardstudio.worker.services import small_models


class Segmenter(Service):
    def __init__(self, setup: Select) -> None:
        self._reference = setup.model
        self._embeddings: LRUCache[object, torch.Tensor] = LRUCache(KEPT_PICTURES)

    def start(self, channel: Channel) -> None:
        self._model, self._processor = small_models.load(
            self._reference,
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
