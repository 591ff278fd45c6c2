"""LoRAs as trainers write them, each with the weights that merging it gives."""

import itertools
import re

import torch

MIXED = ("lora", "lokr", "dora-in", "loha", "dora-out", "lokr-low", "diff")


def trained(state, pattern, prefix, methods, strength=1.0, flat=True, seed=0):
    """For the matrices of ``state`` that match. They take the methods in turn."""
    generator, tensors, merged = torch.Generator().manual_seed(seed), {}, dict(state)

    def random(*shape):
        return 0.2 * torch.randn(shape, generator=generator)

    keys = [k for k, v in state.items() if k.endswith(".weight") and v.dim() > 1]
    keys = [key for key in keys if re.search(pattern, key)]
    for index, (key, method) in enumerate(zip(keys, itertools.cycle(methods))):
        layer, weight = key.removesuffix(".weight"), state[key]
        own, target = _METHODS[method](weight, random, 1 + index % 3)
        merged[key] = torch.lerp(weight, target, strength)
        name = prefix + (layer.replace(".", "_") if flat else layer)
        tensors |= {f"{name}.{end}": tensor for end, tensor in own.items()}
    return tensors, merged


def _pair(weight, random, rank):
    rows, *inner = weight.shape
    down, up = random(rank, *inner), random(rows, rank, *[1] * (len(inner) - 1))
    return down, up, (up.flatten(1) @ down.flatten(1)).view(weight.shape)


def _lora(weight, random, rank):
    down, up, product = _pair(weight, random, rank)
    own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(0.75)}
    return own, weight + product * 0.75 / rank


def _peft(weight, random, rank):
    down, up, product = _pair(weight, random, 2)
    return {"lora_A.weight": down, "lora_B.weight": up}, weight + product


def _tucker(weight, random, rank):
    if weight.dim() == 2:
        return _lora(weight, random, rank)
    rows, columns, *kernel = weight.shape
    down, mid, up = (
        random(rank, columns, 1, 1),
        5 * random(rank, rank, *kernel),
        random(rows, rank, 1, 1),
    )
    product = torch.einsum("oi,ijhw,jc->ochw", up.flatten(1), mid, down.flatten(1))
    return {
        "lora_down.weight": down,
        "lora_mid.weight": mid,
        "lora_up.weight": up,
    }, weight + product


def _dora(kept):
    def make(weight, random, rank):
        own, target = _lora(weight, random, rank)
        others = [dim for dim in range(weight.dim()) if dim != kept]
        norm = torch.linalg.vector_norm(target, dim=others, keepdim=True)
        scale = norm * (1 + random(*norm.shape))
        return own | {"dora_scale": scale}, target * scale / norm

    return make


def _loha(weight, random, rank):
    rows, columns = weight.flatten(1).shape
    own = {f"hada_w{n}_a": 3 * random(rows, rank) for n in "12"}
    own |= {f"hada_w{n}_b": 2 * random(rank, columns) for n in "12"}
    product = (own["hada_w1_a"] @ own["hada_w1_b"]) * (own["hada_w2_a"] @ own["hada_w2_b"])
    return own | {"alpha": torch.tensor(0.5)}, weight + product.view(weight.shape) * 0.5 / rank


def _lokr(is_low_rank):
    def make(weight, random, rank):
        rows, columns, *kernel = weight.shape
        outer = random(2 - rows % 2, 2 - columns % 2)
        shape = (rows // len(outer), columns // outer.shape[1], *kernel)
        own, inner = {"lokr_w1": outer, "alpha": torch.tensor(3.0)}, random(*shape)
        if is_low_rank:
            own |= {
                "lokr_w2_a": random(shape[0], rank),
                "lokr_w2_b": random(rank, inner[0].numel()),
            }
            inner = (own["lokr_w2_a"] @ own["lokr_w2_b"]).view(shape) * 3 / rank
        else:
            own["lokr_w2"] = inner  # alpha then has no effect
        return own, weight + torch.kron(outer.view(*outer.shape, *[1] * len(kernel)), inner)

    return make


def _diff(weight, random, rank):
    change = 0.2 * random(*weight.shape)
    return {"diff": change}, weight + change


_METHODS = {
    "lora": _lora,
    "peft": _peft,
    "tucker": _tucker,
    "dora-in": _dora(1),
    "dora-out": _dora(0),
    "loha": _loha,
    "lokr": _lokr(False),
    "lokr-low": _lokr(True),
    "diff": _diff,
}
