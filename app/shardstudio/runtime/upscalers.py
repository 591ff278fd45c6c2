"""ESRGAN and its like, through spandrel: a file's weights, and a picture enlarged in patches."""

import math
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from shardstudio import system
from shardstudio.checkpoints.files.headers import read_shapes
from shardstudio.errors import ModelError, StudioError
from shardstudio.imaging import tiles
from shardstudio.requests.tiling import Size, Tiling

_PATCH_SIDE = 192  # in the small picture, so that a model fits beside what is loaded
_CONTEXT = 8  # pixels round a patch, for the resampling of its edge


def import_spandrel() -> Any:
    """Without torchvision, which must be of torch's very build, and which no upscaler calls."""
    unused = types.ModuleType("torchvision.transforms.functional")
    vars(unused).update(InterpolationMode=None, normalize=None, rotate=None)
    is_ours = sys.modules.setdefault(unused.__name__, unused) is unused
    try:
        import spandrel
    except ModuleNotFoundError as error:
        raise StudioError(
            f"Upscaling models need {error.name}, which is not installed. Run "
            f"`{system.python_text()} -m pip install --no-deps spandrel einops`."
        ) from None
    finally:
        if is_ours:
            del sys.modules[unused.__name__]
    return spandrel


def load_upscaler(file: Path) -> Any:
    """spandrel's descriptor, on the CPU."""
    spandrel, weights = import_spandrel(), _weights(file)
    try:
        model = spandrel.ModelLoader().load_from_state_dict(
            spandrel.canonicalize_state_dict(weights)
        )
    except Exception:  # each architecture's loader has its own errors
        raise ModelError(
            f"{file.name} is incomplete, or no upscaler that spandrel knows. Choose another, such "
            "as an ESRGAN, SPAN, SwinIR or DAT model."
        ) from None
    if model.purpose not in ("SR", "Restoration"):
        what = "restores faces" if model.purpose == "FaceSR" else "inpaints"
        raise ModelError(f"{file.name} {what}, and enlarges no picture. Choose an upscaler.")
    if (model.input_channels, model.output_channels) != (3, 3):
        raise ModelError(f"{file.name} is not made for RGB pictures. Choose another upscaler.")
    return model.float().eval()


def _weights(file: Path) -> Any:
    """spandrel's own reader would run a TorchScript file's code."""
    if file.suffix.lower() in (".safetensors", ".sft"):
        read_shapes(file)
        return safetensors.torch.load_file(file)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        fault = f"cannot be read: {error.strerror}. Check the file, or download it again"
    except Exception as error:  # a damaged pickle raises nearly anything
        fault = "is damaged or cut short. Download it again"
        if re.search("GLOBAL|TorchScript", str(error)):
            fault = (
                "holds code beside its weights, so it is not opened. Get its safetensors release"
            )
    raise ModelError(f"{file.name} {fault}.")


def enlarged(
    model: Any, picture: Image.Image, size: Size, report: Callable[[int, int], None]
) -> Image.Image:
    """Each patch is brought to the result's scale at once, whatever the model's own is."""
    across, down = picture.width / size[0], picture.height / size[1]
    side = round(_PATCH_SIDE / min(across, down))
    tiling = Tiling.of_tiles(size, (side, side))
    boxes = tiling.boxes

    def patch(number: int) -> Image.Image:
        report(number, len(boxes))
        left, top, right, bottom = boxes[number]
        x, y = (max(0, int(start) - _CONTEXT) for start in (left * across, top * down))
        ends = min(right * across, picture.width), min(bottom * down, picture.height)
        x_end, y_end = map(min, (math.ceil(end) + _CONTEXT for end in ends), picture.size)
        large = _run(model, picture.crop((x, y, x_end, y_end)))
        part = left * across - x, top * down - y, ends[0] - x, ends[1] - y
        box: Any = tuple(model.scale * edge for edge in part)
        return large.resize((right - left, bottom - top), Image.Resampling.LANCZOS, box)

    return tiles.joined(tiling, patch)


def _run(model: Any, patch: Image.Image) -> Image.Image:
    values = torch.tensor(np.asarray(patch)).permute(2, 0, 1)[None] / 255
    large = model(values.to(model.device)).cpu()[0]
    if not large.isfinite().all():
        raise ModelError("The upscaler gives values that are no numbers. Choose another.")
    return Image.fromarray((255 * large).round().byte().permute(1, 2, 0).numpy())
