import inspect

import numpy as np
import torch
from torch import nn

from tests import tiny


def gpu(index):
    return torch.device("vgpu", index)


def run(pipe, **overrides):
    """Call any Flux or SDXL pipeline with the arguments that it takes."""
    nets = getattr(getattr(pipe, "controlnet", None), "nets", None)

    def each(value):
        return [value] * len(nets) if nets else value

    accepted = inspect.signature(pipe.__call__).parameters
    is_hint = "control_image" not in accepted and hasattr(pipe, "controlnet")
    arguments = {
        "prompt": "a cat",
        "height": tiny.SIZE,
        "width": tiny.SIZE,
        "num_inference_steps": 2,
        "guidance_scale": 3.5,
        "max_sequence_length": 16,
        "max_area": tiny.SIZE**2,
        "_auto_resize": False,
        "image": each(tiny.picture()) if is_hint else tiny.picture(),
        "mask_image": tiny.mask(),
        "strength": 0.99,
        "control_image": each(tiny.picture(seed=1)),
        "control_mode": each(1),
        "controlnet_conditioning_scale": each(0.8),
        "generator": torch.Generator().manual_seed(0),
        "output_type": "np",
    }
    if type(pipe).__name__ == "Flux2KleinPipeline":
        arguments["image"] = tiny.picture(64, 64)  # it refuses a smaller one
    return pipe(**{k: v for k, v in arguments.items() if k in accepted} | overrides).images


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def networks(pipe):
    for component in pipe.components.values():
        if isinstance(component, nn.Module):
            yield from getattr(component, "nets", [component])


def pieces(module, depth):
    """Modules that can each be put on a device, looking ``depth`` levels down."""
    is_list = isinstance(module, nn.ModuleList)
    children = [child for child in module.children() if list(child.parameters())]
    if not children or (depth == 0 and not is_list) or module._parameters or module._buffers:
        return [module]
    return [piece for child in children for piece in pieces(child, depth - (not is_list))]


def cut(model, position, first=0, second=1, depth=1):
    for index, piece in enumerate(pieces(model, depth)):
        piece.to(gpu(first if index < position else second))


def spread(pipe):
    """Every model cut in two, and no two models on the same pair of cards."""
    for index, model in enumerate(networks(pipe)):
        cut(model, len(pieces(model, 3)) // 2, index, (index + 3) % 8, depth=3)
    return pipe


def weight_devices(pipe):
    return [
        (name.replace(".base_layer", ""), weight.device)
        for model in networks(pipe)
        for name, weight in model.named_parameters()
        if "lora_" not in name
    ]
