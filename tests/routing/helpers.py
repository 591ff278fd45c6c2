import inspect

import numpy as np
import torch
from accelerate import dispatch_model
from torch import nn

from tests import tiny

MIXED = "Expected all tensors to be on the same device"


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
    return pipe(**{k: v for k, v in arguments.items() if k in accepted} | overrides)[0]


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
    if not children or (depth <= 0 and not is_list):
        return [module]
    if module._parameters or module._buffers:  # all of it moves, and then each child again
        return [module, *(piece for child in children for piece in pieces(child, depth - 1))]
    return [piece for child in children for piece in pieces(child, depth - (not is_list))]


def cut(model, position, first=0, second=1, depth=1):
    for index, piece in enumerate(pieces(model, depth)):
        piece.to(gpu(first if index < position else second))


def spread(pipe):
    """Every model cut in two, and no two models on the same pair of cards."""
    for index, model in enumerate(networks(pipe)):
        cut(model, len(pieces(model, 3)) // 2, index, (index + 3) % 8, depth=3)
    return pipe


def scatter(pipe, draw, depths=(0, 1, 1, 2, 3, 9)):
    """Every model cut at up to six random places, at any depth, over some GPUs and the CPU."""
    devices = ["cpu", *map(gpu, range(draw.randint(2, 8)))]
    for model in networks(pipe):
        parts = pieces(model, draw.choice(depths))
        cuts = draw.sample(range(len(parts)), min(len(parts), draw.randint(1, 6)))
        device = draw.choice(devices)
        for index, part in enumerate(parts):
            device = draw.choice(devices) if index in cuts else device
            part.to(device)
    return pipe


def denoiser(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def dispatch(model, share=0.5, first="vgpu:0", second="vgpu:1"):
    """Cuts it between two of its blocks, as ``device_map`` does, with accelerate's hooks."""
    names = [name for name, _ in model.named_parameters(recurse=False)]
    for name, child in model.named_children():
        is_list = isinstance(child, nn.ModuleList)
        names += [f"{name}.{index}" for index in range(len(child))] if is_list else [name]
    blocks = [index for index, name in enumerate(names) if "." in name] or range(len(names))
    start = blocks[int(share * len(blocks))]
    devices = {name: first if index < start else second for index, name in enumerate(names)}
    dispatch_model(model, devices, main_device=first)


def with_cut_denoiser(pipe, **options):
    dispatch(denoiser(pipe.to(gpu(0))), **options)
    return pipe


def weight_devices(pipe):
    return [
        (name.replace(".base_layer", ""), weight.device)
        for model in networks(pipe)
        for name, weight in model.named_parameters()
        if "lora_" not in name
    ]
