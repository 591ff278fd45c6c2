"""Pose maps: OpenPose's drawing from known joints, and the two models' calls on small ones."""

import contextlib
import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from shardstudio.engine.helpers.small_models import ControlMaps
from shardstudio.errors import BadInput
from shardstudio.imaging.control.poses import COCO_JOINTS, pose_map
from shardstudio.imaging.metadata.png_record import read_record
from shardstudio.settings import Settings
from shardstudio.worker.service import Channel
from shardstudio.worker.services import poses
from shardstudio.worker.services.small_models import load_small_model
from tests import jobs, tiny

# Of a person who faces us, in COCO's order: the nose, and then left and right of each pair.
JOINTS = np.array(
    [
        *[(50, 20), (56, 14), (44, 14), (64, 16), (36, 16), (64, 32), (36, 32), (76, 42), (24, 42)],
        *[(86, 54), (14, 30), (58, 58), (42, 58), (62, 76), (38, 76), (62, 94), (34, 94)],
    ]
)
NECK = 17
POINTS = np.vstack([JOINTS, [(50, 32)]])
# OpenPose's table: its joints as numbered here, its limbs, and the colour of each of either.
ORDER = 0, NECK, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3
LIMBS = "1-2 1-5 2-3 3-4 5-6 6-7 1-8 8-9 9-10 1-11 11-12 12-13 1-0 0-14 14-16 0-15 15-17"
COLOURS = """ff0000 ff5500 ffaa00 ffff00 aaff00 55ff00 00ff00 00ff55 00ffaa 00ffff 00aaff 0055ff
    0000ff 5500ff aa00ff ff00ff ff00aa ff0055"""


def person(scale=(1, 1), shift=(0, 0)):
    return np.column_stack([JOINTS / 100 * scale + shift, np.ones(len(JOINTS))])


def test_joints_and_limbs_have_openposes_colours_and_order():
    drawn = pose_map(np.array([person()]), (1000, 500))
    colours = [tuple(bytes.fromhex(colour)) for colour in COLOURS.split()]
    points = POINTS[list(ORDER)] * (10, 5)
    assert [drawn.getpixel(tuple(point)) for point in points.tolist()] == colours
    for limb, colour in zip(LIMBS.split(), colours, strict=False):
        middle = points[[int(end) for end in limb.split("-")]].mean(axis=0)
        assert drawn.getpixel(tuple(map(int, middle))) == tuple(round(0.6 * n) for n in colour)
    assert len(drawn.getcolors()) == 1 + 18 + 17


def test_several_people_are_drawn_and_what_is_hidden_is_not():
    left, right = person((0.5, 1)), person((0.5, 1), (0.5, 0))
    both = pose_map(np.array([left, right]), (1000, 500))
    assert jobs.difference(*np.hsplit(jobs.pixels(both), 2)) == 0
    left[[COCO_JOINTS.index(name) for name in ("right wrist", "left shoulder")], 2] = 0.1
    colours = {colour for _, colour in pose_map(np.array([left]), (1000, 500)).getcolors()}
    wrist, forearm, neck, knee = (170, 255, 0), (153, 153, 0), (255, 85, 0), (0, 255, 255)
    assert knee in colours and not {wrist, forearm, neck} & colours


@pytest.mark.parametrize("experts", [1, 3])
def test_each_person_that_the_detector_finds_gets_the_pose_models_joints(tmp_path, experts):
    folders = tiny.pose_models(tmp_path, experts)
    picture, control = tiny.picture(96, 48), jobs.control(preprocess="pose")
    with contextlib.closing(ControlMaps(Settings(**folders))) as maps:
        made = maps.make(picture, control, (256, 128), "crop")
        with pytest.raises(BadInput, match=r"Nobody was found.*--preprocess none"):
            maps.make(Image.new("RGB", (64, 64)), control, (64, 64), "crop")

    seen, people = picture.resize((1024, 512), Image.Resampling.LANCZOS), []
    detect = transformers.pipeline("object-detection", folders["person_model"], device="cpu")
    names = ("xmin", "ymin", "xmax", "ymax")
    detect._get_bounding_box = lambda box: dict(zip(names, box.tolist(), strict=True))  # unrounded
    model = transformers.VitPoseForPoseEstimation.from_pretrained(folders["pose_model"])
    processor = transformers.VitPoseImageProcessorPil.from_pretrained(folders["pose_model"])
    found = detect(seen, threshold=0.8)
    for x, y, right, bottom in (f["box"].values() for f in found if f["label"] == "person"):
        boxes = [[[x, y, right - x, bottom - y]]]
        with torch.no_grad():
            inputs = processor(seen, boxes=boxes, return_tensors="pt")
            answer = model(**inputs, dataset_index=torch.tensor([0]))
        ((joints,),) = processor.post_process_pose_estimation(answer, boxes=boxes)
        people.append(np.column_stack([joints["keypoints"].numpy() / seen.size, joints["scores"]]))
    assert 1 < len(people) < len(found)
    ours, theirs = (jobs.pixels(m).any(axis=2) for m in (made, pose_map(people, made.size)))
    assert ours.any() and np.array_equal(ours, theirs)


def test_the_published_detector_needs_no_timm(tmp_path):
    """Its files have timm's names for the ResNet, which are made here from transformers' own."""
    stages = transformers.ResNetConfig(out_features=[f"stage{n}" for n in (1, 2, 3, 4)])
    with torch.device("meta"):
        shapes = tiny.detr(stages).state_dict()
    names = {}
    for key in shapes:
        old = key.replace("backbone.model.", "backbone.conv_encoder.model.")
        old = re.sub(r"embedder\.embedder\.(\w+)", r"\1.1", old)
        old = re.sub(r"encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", old)
        old = re.sub(r"layer\.(\d)\.(\w+)", lambda m: f"{m[2]}.{int(m[1]) + 1}", old)
        old = old.replace("shortcut.convolution", "downsample.0")
        old = old.replace("shortcut.normalization", "downsample.1")
        names[key] = old.replace("convolution.", "conv").replace("normalization.", "bn")
    assert "model.backbone.conv_encoder.model.layer4.2.bn3.running_var" in names.values()
    numbered = enumerate(shapes.items())
    weights = {names[key]: torch.full(value.shape, n).half() for n, (key, value) in numbered}
    save_file(weights, tmp_path / "model.safetensors")
    config = {k: v for k, v in tiny.detr().config.to_dict().items() if "backbone" not in k}
    (tmp_path / "config.json").write_text(json.dumps(config | {"backbone": "resnet50"}))
    transformers.DetrImageProcessorPil().save_pretrained(tmp_path)
    classes = transformers.DetrForObjectDetection, transformers.DetrImageProcessorPil
    channel = Channel(print, threading.Event())
    model, _ = load_small_model(str(tmp_path), *classes, "person", channel, poses.without_timm)
    assert [value.flatten()[0] for value in model.state_dict().values()] == [*range(len(shapes))]


def test_a_pose_steers_with_the_unions_mode_and_its_models_are_recorded(cli, models, tmp_path):
    folders = tiny.pose_models(tmp_path)
    flags = ["--model", models / "flux", "--controlnet", models / "union", "--virtual-gpus", 1]
    flags += ["--person-model", folders["person_model"], "--pose-model", folders["pose_model"]]
    flags += ["--image", models / "picture.png", "--preprocess", "pose", "--steps", 1]
    code, output, errors = cli("generate", "flux", *flags, "--out", tmp_path / "out")
    assert code == 0, errors
    record = read_record(Path(output.strip()))
    assert (record["controls"][0]["mode"], record["run"]["pose_model"]) == (4, "vitpose")
    plan = cli("plan", "flux", "--demo", "--assume-gpus", "3090", "--preprocess", "pose", "--json")
    assert json.loads(plan[1])["download_bytes"] == 511_000_000
