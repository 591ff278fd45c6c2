"""Requests for the small checkpoints, and what stock diffusers makes of the same."""

import functools
import sys
import time

import numpy as np
import torch
from PIL import Image

from shardstudio import pipelines
from shardstudio.events import Done, Saved
from shardstudio.protocol import Draw
from shardstudio.requests.tasks import Control, DrawRequest, InpaintRequest
from tests import tiny
from tests.routing.helpers import run

SHARED = {"prompts": ("a cat",), "steps": 2, "guidance": 3.5, "seed": 0}
_PATIENCE_SECONDS = 240 if sys.platform == "win32" else 60  # under Wine, workers start slowly


def control(**options):
    defaults = {"controlnet": "plain", "preprocess": "none", "scale": 0.8, "end": 1.0}
    return Control(**{"image": tiny.picture(seed=1)} | defaults | options)


def flux(**options):
    return DrawRequest(**SHARED | {"model": "flux", "controls": (control(),)} | options)


def inpaint(**options):
    own = {"model": "inpaint", "image": tiny.picture(), "mask": tiny.mask(), "strength": 0.99}
    return InpaintRequest(**SHARED | own | {"steps": 3} | options)


def draw(request, stack, prompt="a cat", seed=0, **options):
    """A worker's task, for a request that leaves nothing open. Its controls are maps already."""
    pipeline = pipelines.pipeline_for(request.kind, stack)
    inputs = pipeline.prepare(request, stack, lambda picture, _, size, __: picture.rgb.resize(size))
    return Draw(inputs, prompt, seed, **options)


def call(pipeline, task, **options):
    """A planned pipeline's picture for a task."""
    options |= {"tile_vae": task.tile_vae, "previews": task.previews}
    return pipeline(task.inputs, task.prompt, task.seed, **options).image


def stock(pipe, **options):
    """For inpainting, with the unmasked pixels put back as the app does."""
    if not hasattr(pipe, "unet"):
        return pixels(run(pipe, output_type="pil", **options)[0])
    drawn = run(pipe, output_type="pil", **{"num_inference_steps": 3} | options)[0]
    return pixels(Image.composite(drawn, tiny.picture(), tiny.mask()))


@functools.cache
def usual(kind="flux", seed=0):
    """Stock diffusers' picture for ``flux()`` or ``inpaint()``."""
    return stock(getattr(tiny, kind)(), generator=torch.Generator().manual_seed(seed))


def pixels(image):
    if isinstance(image, Image.Image):
        return np.asarray(image, dtype=int)
    with Image.open(image) as opened:
        return np.asarray(opened, dtype=int)


def pictures(job):
    events = list(job.events())
    assert isinstance(events[-1], Done), events[-1]
    saved = sorted((e for e in events if isinstance(e, Saved)), key=lambda e: e.picture)
    return [pixels(event.path) for event in saved]


def difference(one, other):
    return np.abs(one - other).max()


def ending(job):
    return list(job.events())[-1]


def wait_until(condition, seconds=_PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value
