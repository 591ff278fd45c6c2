"""Finds people with DETR, and then each one's joints with ViTPose, on the CPU."""

from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from shardstudio.errors import ModelError
from shardstudio.imaging.control.poses import COCO_JOINTS
from shardstudio.worker.service import Channel, Service
from shardstudio.worker.services.small_models import load_small_model

_LEAST_SCORE = 0.8  # of a person; DETR is sure of most things
_MOST_PEOPLE = 32
_COCO = 0  # the first of the data sets that ViTPose+ has an expert for


class PoseFinder(Service):
    def start(self, channel: Channel) -> None:
        self._detector, self._detector_input = load_small_model(
            self._setup.person_model,
            transformers.DetrForObjectDetection,
            transformers.DetrImageProcessorPil,
            "person",
            channel,
            without_timm,
        )
        self._model, self._model_input = load_small_model(
            self._setup.pose_model,
            transformers.VitPoseForPoseEstimation,
            transformers.VitPoseImageProcessorPil,
            "pose",
            channel,
        )
        if "person" not in self._detector.config.id2label.values():
            raise ModelError(
                "The --person-model knows no people. Use one that was trained on COCO."
            )
        if self._model.config.num_labels != len(COCO_JOINTS):
            raise ModelError("The --pose-model has other joints than COCO's 17. Choose another.")

    @torch.no_grad()
    def run(self, task: Image.Image, channel: Channel) -> np.ndarray:
        """As ``pose_map`` takes them. The largest come last, and so are drawn in front."""
        boxes = sorted(self._boxes(task), key=lambda box: box[2] * box[3])[-_MOST_PEOPLE:]
        people = np.array([self._joints(task, box) for box in boxes])
        return people.reshape(-1, len(COCO_JOINTS), 3) / (*task.size, 1)

    def _boxes(self, picture: Image.Image) -> list[list[float]]:
        """Each has its left, its top, its width and its height."""
        answer = self._detector(**self._detector_input(images=picture, return_tensors="pt"))
        (found,) = self._detector_input.post_process_object_detection(
            answer, _LEAST_SCORE, [picture.size[::-1]]
        )
        labels = self._detector.config.id2label
        pairs = zip(found["labels"].tolist(), found["boxes"].tolist(), strict=True)
        corners = (box for label, box in pairs if labels[label] == "person")
        return [[left, top, right - left, bottom - top] for left, top, right, bottom in corners]

    def _joints(self, picture: Image.Image, box: list[float]) -> np.ndarray:
        inputs = self._model_input(picture, boxes=[[box]], return_tensors="pt")
        answer = self._model(**inputs, dataset_index=torch.tensor([_COCO]))
        ((found,),) = self._model_input.post_process_pose_estimation(answer, boxes=[[box]])
        return np.column_stack([found["keypoints"], found["scores"]])


def without_timm(config: dict[str, Any]) -> dict[str, Any]:
    """DETR's published files name timm's ResNet-50, and transformers has the same network."""
    backbone = config.get("backbone_config") or {"backbone": config.get("backbone", "resnet50")}
    if backbone.get("backbone") != "resnet50" or config.get("dilation"):
        return {}
    stages = transformers.ResNetConfig(out_features=[f"stage{n}" for n in (1, 2, 3, 4)])
    own = {key: value for key, value in config.items() if "backbone" not in key}
    return {
        "config": transformers.DetrConfig(**own, backbone_config=stages),
        "key_mapping": _timm_renamings(),
    }


def _timm_renamings() -> dict[str, str]:
    start, renamings = r"conv_encoder\.model\.", {}
    for theirs, ours in (("conv", "convolution"), ("bn", "normalization")):
        renamings[rf"{start}{theirs}1\."] = f"model.embedder.embedder.{ours}."
        for stage in range(4):
            block, own = (
                rf"{start}layer{stage + 1}\.(\d+)\.",
                rf"model.encoder.stages.{stage}.layers.\1.",
            )
            shortcut = 0 if theirs == "conv" else 1
            renamings[rf"{block}downsample\.{shortcut}\."] = f"{own}shortcut.{ours}."
            for layer in range(3):
                renamings[rf"{block}{theirs}{layer + 1}\."] = f"{own}layer.{layer}.{ours}."
    return renamings
