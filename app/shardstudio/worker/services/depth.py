"""Depth maps. The model is small, so it runs on the CPU and takes nothing from a plan."""

import numpy as np
import torch
import transformers
from PIL import Image

from shardstudio.worker.service import Channel, Service
from shardstudio.worker.services import small_models


class DepthMaps(Service):
    def start(self, channel: Channel) -> None:
        self._model, self._processor = small_models.load(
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
