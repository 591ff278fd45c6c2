"""Draws people as OpenPose does, since the pose ControlNets were trained on its maps."""

import colorsys
import itertools
import math

import cv2
import numpy as np
from PIL import Image

from shardstudio.imaging.control.maps import Size

# The joints that a pose model finds, in COCO's order.
COCO_JOINTS = (
    "nose",
    *(
        f"{side} {part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
_SIDES = ("right", "left")
_ARMS = [[f"{side} {part}" for part in ("shoulder", "elbow", "wrist")] for side in _SIDES]
_LEGS = [[f"{side} {part}" for part in ("hip", "knee", "ankle")] for side in _SIDES]
# In OpenPose's order, from which each has its colour.
_JOINTS = (
    *("nose", "neck", *_ARMS[0], *_ARMS[1], *_LEGS[0], *_LEGS[1]),
    *("right eye", "left eye", "right ear", "left ear"),
)
_LIMBS = (
    *(("neck", arm[0]) for arm in _ARMS),
    *(limb for arm in _ARMS for limb in itertools.pairwise(arm)),
    *(limb for leg in _LEGS for limb in itertools.pairwise(["neck", *leg])),
    ("neck", "nose"),
    *(limb for s in _SIDES for limb in itertools.pairwise(["nose", f"{s} eye", f"{s} ear"])),
)
_COLOURS = 255 * np.array(
    [colorsys.hsv_to_rgb(n / len(_JOINTS), 1, 1) for n in range(len(_JOINTS))]
)
_LIMB_SHADE = 0.6
_RADIUS = 4 / 512  # of a joint and of a limb, as a share of the shorter side
_LEAST_SCORE = 0.3


def pose_map(people: np.ndarray, size: Size) -> Image.Image:
    """``people`` has x, y and a score for each one's COCO_JOINTS. x and y run from 0 to 1."""
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    radius = max(1, round(_RADIUS * min(size)))
    for person in people:
        joints = _seen_joints(person, size)
        for (start, end), colour in zip(_LIMBS, _COLOURS, strict=False):
            if start in joints and end in joints:
                outline = _limb_outline(joints[start], joints[end], radius)
                cv2.fillConvexPoly(canvas, outline, (_LIMB_SHADE * colour).round().tolist())
        for name, colour in zip(_JOINTS, _COLOURS, strict=True):
            if name in joints:
                cv2.circle(canvas, _pixel(joints[name]), radius, colour.round().tolist(), -1)
    return Image.fromarray(canvas)


def _seen_joints(person: np.ndarray, size: Size) -> dict[str, np.ndarray]:
    found = zip(COCO_JOINTS, person, strict=True)
    joints = {name: joint[:2] * size for name, joint in found if joint[2] >= _LEAST_SCORE}
    if all(arm[0] in joints for arm in _ARMS):  # COCO has no neck
        joints["neck"] = (joints["left shoulder"] + joints["right shoulder"]) / 2
    return joints


def _limb_outline(start: np.ndarray, end: np.ndarray, radius: int) -> np.ndarray:
    across, down = end - start
    axes = round(math.hypot(across, down) / 2), radius
    angle = round(math.degrees(math.atan2(down, across)))
    return cv2.ellipse2Poly(_pixel((start + end) / 2), axes, angle, 0, 360, 1)


def _pixel(point: np.ndarray) -> tuple[int, int]:
    return round(point[0]), round(point[1])
