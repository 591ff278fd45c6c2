"""ComfyUI's int8, written from its definition in float64. It shares no code with the app."""

import functools
import json
import re

import numpy as np
import torch

from tests.checkpoints.originals import under


@functools.cache
def hadamard(size):
    """Kronecker powers of a 4 x 4 of ones whose anti-diagonal is -1, made orthogonal."""
    smallest = np.array([[-1 if i + j == 3 else 1 for j in range(4)] for i in range(4)])
    matrix = functools.reduce(np.kron, [smallest] * round(np.log(size) / np.log(4)))
    return torch.tensor(matrix / np.sqrt(size))


def turned(values, matrix):
    return (values.double().unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


def encoded(values, group, by_row=True):
    """The integers, and their scales."""
    values = turned(values, hadamard(group)) if group else values.double()
    largest = values.abs().amax(-1, keepdim=True) if by_row else values.abs().max()
    scales = (largest / 127).clamp(min=1e-30)
    return (values / scales).round(), scales


def decoded(integers, scales, group):
    return (turned(integers * scales, hadamard(group).T) if group else integers * scales).float()


def product(inputs, integers, scales, bias, group):
    """Each token is rotated and rounded as a row of the weight was."""
    narrow, own_scales = encoded(inputs, group)
    outputs = (narrow @ integers.T) * own_scales * scales.flatten()
    return (outputs if bias is None else outputs + bias).to(inputs.dtype)


def marker(**recipe):
    return torch.tensor([*json.dumps({"format": "int8_tensorwise"} | recipe).encode()]).byte()


def layer(name, weight, group, by_row=True):
    """The tensors of a file."""
    integers, scales = encoded(weight, group, by_row)
    recipe = {"convrot": True, "convrot_groupsize": group} if group else {}
    own = {"weight": integers.to(torch.int8), "weight_scale": scales.float()}
    return under(f"{name}.", own | {"comfy_quant": marker(**recipe)})


def file_of(tensors, group):
    """With the matrices of its blocks in int8."""
    stored = dict(tensors)
    for key, tensor in tensors.items():
        if tensor.dim() == 2 and "block" in key and "rel" not in key:
            stored |= layer(key.removesuffix(".weight"), tensor, group)
    return stored


def computing_in_int8(model, pattern, group=None):
    """Has a stock model's layers multiply so. By default, in the largest groups that fill a row."""
    for path, own in model.named_modules():
        if type(own) is torch.nn.Linear and re.search(pattern, path) and "lora_" not in path:
            fitting = next((size for size in (256, 64, 16, 4) if own.in_features % size == 0), 0)
            size = fitting if group is None else group
            own.forward = functools.partial(_forward, own, *encoded(own.weight, size), size)
    return model


def _forward(own, integers, scales, group, inputs):
    return product(inputs, integers, scales, own.bias, group)
